"""The engine `docker`, for any daemon that speaks Docker's API: Docker with runc or gVisor, and Podman."""
