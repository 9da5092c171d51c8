# Run by the emulated machine as it boots. Its second serial port is for output, and its third for the verdict.
set -eu
exec >/dev/ttyS1 2>&1
export HOME=/root
# With no swap, a limit that forgot it would pass too.
mkswap -q /dev/vdb
swapon /dev/vdb
systemctl start multi-user.target
echo "Linux $(uname -r), $(systemctl --version | head -n 1)"

cd /opt
eval "set -- $(cat arguments)"
status=0
/opt/venv/bin/python -m pytest -v -s --color=no --tb=short "$@" || status=$?
echo "$status" >/dev/ttyS2
