# Set-up that scripts/start and scripts/test share. Sourced from the checkout's root.

say() { printf '%s\n' "$*" >&2; }

# install_system PACKAGE...  Asks first, unless run by root or in CI.
install_system() {
  [ $# -gt 0 ] || return 0
  local install sudo=()
  if command -v apt-get >/dev/null; then
    install=(env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends)
  elif command -v dnf >/dev/null; then
    install=(dnf install -y)
  elif command -v pacman >/dev/null; then
    install=(pacman -S --needed --noconfirm)
  elif command -v zypper >/dev/null; then
    install=(zypper --non-interactive install)
  else
    say "Install these with your package manager, then run this again: $*"
    return 1
  fi
  if [ "$(id -u)" != 0 ]; then
    sudo=(sudo)
    if [ -z "${CI:-}" ]; then
      local answer=
      read -r -p "Install the system packages '$*' with sudo? [y/N] " answer || true
      case $answer in
        y | Y | yes) ;;
        *) say "Not installed: $*"; return 1 ;;
      esac
    fi
  fi
  if command -v apt-get >/dev/null; then
    "${sudo[@]}" apt-get update -q >&2 || say "Going on with the package lists as they are."
  fi
  "${sudo[@]}" "${install[@]}" "$@" >&2
}

# ensure_programs PROGRAM:DEBIAN-PACKAGE...
ensure_programs() {
  local pair missing=()
  for pair; do
    PATH="$PATH:/usr/sbin:/sbin" command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  install_system "${missing[@]}"
}

find_python() {
  local name
  for name in ${PYTHON:-} python3 python3.13 python3.12 python3.11; do
    if "$name" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      printf '%s\n' "$name"
      return 0
    fi
  done
  return 1
}

ensure_bubblewrap() {
  command -v bwrap >/dev/null || install_system bubblewrap
}

# ensure_environment GROUP  Makes .venv, with the project, JupyterLab and a dependency group.
ensure_environment() {
  if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    if ! find_python >/dev/null; then
      if ! command -v apt-get >/dev/null; then
        install_system python3
      elif python3 -c 'import sys; sys.exit(sys.version_info >= (3, 11))' 2>/dev/null; then
        install_system python3.11 python3.11-venv
      else
        install_system python3 python3-venv
      fi
    fi
    local python
    python=$(find_python) || { say "Python 3.11 or newer is needed. Install it, or name it in PYTHON."; return 1; }
    "$python" -m venv --clear .venv
  fi
  local stamp=".venv/installed-$1" wanted
  wanted="$PWD $(cat pyproject.toml data/*.json data/kernelspec/* data/labextension/{package.json,schemas/*/*} | cksum)"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    say "Installing Python packages into .venv. The first time, this takes a minute or two."
    .venv/bin/python -m pip install -qq 'pip>=25.1'
    .venv/bin/python -m pip install -qq --editable '.[lab]' --group "$1"
    printf '%s' "$wanted" >"$stamp"
  fi
  PATH="$PWD/.venv/bin:$PATH"
}

# run_machine NAME PYTEST-ARGUMENT...  Runs tests/vm/NAME.py in an emulated Debian.
run_machine() {
  if [ "$(id -u)" != 0 ] || [ "$(uname -m)" != x86_64 ]; then
    say "This needs root, to build the machine's disk, and an x86-64 host, whose Python packages go into it."
    return 1
  fi
  ensure_programs mmdebstrap:mmdebstrap mke2fs:e2fsprogs qemu-system-x86_64:qemu-system-x86
  ensure_environment dev
  umask 022
  PATH="$PATH:/usr/sbin:/sbin" exec python tests/vm/machine.py "$@"
}
