#!/usr/bin/python3 -IS
"""The test cluster's runtime for gVisor. Debian has runsc but not its shim for containerd, so runc's shim calls this.

Each of a pod's containers gets a gVisor kernel of its own, on the pod's network. Only the pause container is runc's.
"""

import json
import os
import subprocess
import sys

KIND = "io.kubernetes.cri.container-type"


def take_over(bundle, id):
    with open(path := f"{bundle}/config.json") as file:
        spec = json.load(file)
    if spec["annotations"].pop(KIND) == "container":
        for mount in spec["mounts"]:
            if mount["destination"] == "/dev/shm":  # as gVisor's shim does. On a bind, named semaphores hang
                mount.update(type="tmpfs", options=["rw"])
        with open(path, "w") as file:
            json.dump(spec, file)
        open(f"/run/gvisor-{id}", "w").close()


def main(words):
    if "--bundle" in words:
        take_over(words[words.index("--bundle") + 1], words[-1])
    if not any(os.path.exists(f"/run/gvisor-{word}") for word in words):
        os.execvp("runc", ["runc", *words])
    elif "kill" in words:  # that shim does not know runsc's words for "it has ended already"
        subprocess.run(["runsc", *words], stderr=subprocess.DEVNULL)
    else:
        os.execvp("runsc", ["runsc", "--network=host", *words])


if __name__ == "__main__":
    main(sys.argv[1:])
