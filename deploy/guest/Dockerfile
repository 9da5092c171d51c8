# An image for sandboxes to run. It holds nothing of sandbox-kernel: the gateway delivers the guest agent.
#
# BASE may be any image of the Debian family, Ubuntu's included. Its own Python is used if it has one with pip.
ARG BASE=python:3.13-slim
FROM ${BASE}

USER root
RUN packages="ca-certificates curl git passwd" \
    && { python3 -m pip --version >/dev/null 2>&1 || packages="$packages python3 python3-pip"; } \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -c "import sys; sys.exit(0 if sys.version_info >= (3, 9) else 'BASE needs Python 3.9 or newer.')" \
    && /usr/sbin/groupadd --gid 60700 sandbox \
    && /usr/sbin/useradd --uid 60700 --gid 60700 --key UID_MAX=60700 --create-home --no-log-init sandbox

# A distribution's pip refuses to install outside a virtual environment, but this image has no other use for its Python.
ARG PACKAGES=""
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir ipykernel $PACKAGES

# An engine picks the user itself. This user is for whatever else runs the image. It is a number, so that Kubernetes
# can tell that it is not root.
USER 60700:60700
CMD ["python3"]

ARG BASE
LABEL org.opencontainers.image.title="sandbox-kernel guest" \
      org.opencontainers.image.description="Python with ipykernel, pip, git and curl, for sandboxes to run" \
      org.opencontainers.image.base.name="${BASE}"
