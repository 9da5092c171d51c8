"""Linux mechanisms that the engines share: cgroups, seccomp, namespaces and mounts."""
