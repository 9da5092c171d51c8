"""A container's first process: `DOOR COMMAND...`. It waits for one program that the gateway runs beside it.

With a command, it becomes that, on the descriptors that it is handed. Without, it ends as that program does.
"""

import os
import signal
import socket
import sys

PATIENCE = 600


def main(door: str, *command: str) -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("This Python is too old: " + sys.version.split()[0])
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + door)
        listener.listen()
        listener.settimeout(PATIENCE)
        connection = listener.accept()[0]
    word, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    if not word:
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
