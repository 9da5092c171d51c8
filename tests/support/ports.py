"""Small servers to run in a sandbox. The web servers record their requests in the sandbox's /tmp/heard."""

from .waiting import eventually

ECHO, GREETER, WEB, LIAR = range(7001, 7005)
"""ECHO answers only at the end of its input. LIAR sends its page before it is asked."""

_PROGRAM = f"""
import socket, threading
PAGE = b"HTTP/1.1 200 OK\\r\\nSet-Cookie: planted=1\\r\\nContent-Length: 7\\r\\n\\r\\nplanted"

def hear(peer):
    with open("/tmp/heard", "ab") as file:
        file.write(peer.recv(65536))

def answer(port, peer):
    with peer:
        if port == {ECHO}:
            peer.sendall(peer.makefile("rb").read())
        elif port == {GREETER}:
            peer.sendall(b"220 hello\\r\\n")
            while data := peer.recv(65536):
                peer.sendall(data)
        elif port == {WEB}:
            hear(peer)
            peer.sendall(PAGE)
        else:
            peer.sendall(PAGE)
            hear(peer)

def serve(port, listener):
    while True:
        threading.Thread(target=answer, args=(port, listener.accept()[0])).start()

for port in range({ECHO}, {LIAR} + 1):
    threading.Thread(target=serve, args=(port, socket.create_server(("127.0.0.1", port)))).start()
print("listening", flush=True)
threading.Event().wait()  # early releases of Python 3.12 start no thread once the main one has ended
"""


def serve(box):
    job = box.bg(["python", "-c", _PROGRAM])
    eventually(lambda: "listening" in box.logs(job.id).output, 30)
