# The shared gateway. Build it from the top of the checkout. BASE needs Python 3.11 or newer, with pip.
ARG BASE=python:3.13-slim
FROM ${BASE}

USER root
COPY pyproject.toml README.md LICENSE /source/
COPY data /source/data
COPY jupyter_ext /source/jupyter_ext
COPY sandbox_kernel /source/sandbox_kernel
# A distribution's pip refuses to install outside a virtual environment, but this image has no other use for its Python.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "/source[kubernetes]" && rm -rf /source

# This differs from the guests' id, so that neither ever owns the other's files.
USER 60701:60701
ENV HOME=/tmp
CMD ["jupyter-sandbox", "serve", "--config", "/etc/sandbox-kernel/settings/service.toml"]
