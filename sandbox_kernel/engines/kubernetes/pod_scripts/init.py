"""A container's first process. Usage: `init.py SOCKET_NAME [COMMAND...]`.

It waits on an abstract unix socket for one script that the gateway runs in the container. With a command, it takes that
script's descriptors as its stdio and executes the command. Without one, it succeeds if the script sends a byte, and
fails if not.
"""

import os
import signal
import socket
import sys

TIMEOUT = 600


def main(socket_name: str, *command: str) -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("This Python is too old: " + sys.version.split()[0])
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + socket_name)
        listener.listen()
        listener.settimeout(TIMEOUT)
        connection = listener.accept()[0]
    signal_byte, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    if not signal_byte:
        sys.exit("The gateway went away.")
    if command:
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        # The kubelet names the API server in these, whatever the pod asks for.
        env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
        os.execvpe(command[0], command, env)


if __name__ == "__main__":
    main(*sys.argv[1:])
