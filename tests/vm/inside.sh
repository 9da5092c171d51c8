# Run by the emulated machine as it boots. Its second serial port is for output, and its third for the verdict.
set -eu
exec >/dev/ttyS1 2>&1
export HOME=/root
# With no swap, a limit that forgot it would pass too.
mkswap -q /dev/vdc
swapon /dev/vdc
systemctl start multi-user.target
echo "Linux $(uname -r), $(systemctl --version | head -n 1), $(bwrap --version)"

eval "set -- $(cat /opt/vm/arguments)"
status=0
/opt/venv/bin/python -m pytest -v -s --color=no --tb=short /opt/vm/checks.py "$@" || status=$?
echo "$status" >/dev/ttyS2
