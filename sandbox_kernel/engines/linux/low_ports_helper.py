"""A script that runs on the host and lets a box's processes listen on ports below 1024.

Usage: `low_ports_helper.py NAMESPACE`, where NAMESPACE is an open descriptor of the box's network namespace. The
setting applies to that namespace alone.
"""

import ctypes
import fcntl
import os
import sys

_NS_GET_USERNS = 0xB701


def main() -> None:
    namespace = int(sys.argv[1])
    setns = ctypes.CDLL(None).setns
    if os.fstat(namespace).st_ino == os.stat("/proc/self/ns/net").st_ino:
        sys.exit("This is the host's network namespace.")
    setns(fcntl.ioctl(namespace, _NS_GET_USERNS), 0)
    if setns(namespace, 0) != 0:
        sys.exit("The box's network namespace cannot be joined.")
    os.write(os.open("/proc/sys/net/ipv4/ip_unprivileged_port_start", os.O_WRONLY), b"0")


if __name__ == "__main__":
    main()
