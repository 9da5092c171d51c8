"""Run as a script, on the host: `low_ports.py NAMESPACE`. Lets a box's processes listen on ports below 1024.

NAMESPACE is an open descriptor of the box's network namespace, which is all that the setting applies to.
"""

import ctypes
import fcntl
import os
import sys

_NS_GET_USERNS = 0xB701


def main() -> None:
    namespace, setns = int(sys.argv[1]), ctypes.CDLL(None).setns
    if os.fstat(namespace).st_ino == os.stat("/proc/self/ns/net").st_ino:
        sys.exit("that is the host's")
    setns(fcntl.ioctl(namespace, _NS_GET_USERNS), 0)
    if setns(namespace, 0) != 0:
        sys.exit("it cannot be joined")
    os.write(os.open("/proc/sys/net/ipv4/ip_unprivileged_port_start", os.O_WRONLY), b"0")


if __name__ == "__main__":
    main()
