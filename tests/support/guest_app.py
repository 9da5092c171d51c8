"""A web server for previews, which runs in the sandbox. It keeps what it is sent in seen.jsonl."""

import asyncio
import hashlib
import json
import sys

from tornado import web, websocket

GO_ON = asyncio.Event()


def note(request):
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"target": request.uri, "headers": dict(request.headers)}), file=file)


class Anything(web.RequestHandler):
    """Answers any request. The query may give the status, headers as `NAME: VALUE`, and the body."""

    def get(self):
        note(self.request)
        self.set_status(int(self.get_query_argument("status", "200")))
        for name, _, value in (line.partition(": ") for line in self.get_query_arguments("header")):
            (self.set_header if name == "Content-Type" else self.add_header)(name, value)
        if self.get_status() != 304:
            self.write(self.get_query_argument("body", sys.argv[2]))

    post = put = delete = head = get

    def decode_argument(self, value, name=None):
        return value.decode(errors="replace")


class Events(web.RequestHandler):
    async def get(self):
        GO_ON.clear()
        self.set_header("Content-Type", "text/event-stream")
        self.write("data: first\n\n")
        await self.flush()
        await GO_ON.wait()
        self.write("data: second\n\n")

    def post(self):
        GO_ON.set()

    def on_connection_close(self):
        open("hung-up", "w").close()


@web.stream_request_body
class Upload(web.RequestHandler):
    def prepare(self):
        self.digest = hashlib.sha256()

    def data_received(self, chunk):
        self.digest.update(chunk)
        open("uploading", "w").close()

    def post(self):
        self.write(self.digest.hexdigest())


class Echo(websocket.WebSocketHandler):
    def select_subprotocol(self, subprotocols):
        return subprotocols[-1] if subprotocols else None

    def open(self):
        note(self.request)

    def on_message(self, message):
        self.write_message(message, binary=isinstance(message, bytes))


async def main():
    routes = [("/events", Events), ("/upload", Upload), ("/ws", Echo)]
    routes += [("/files/(.*)", web.StaticFileHandler, {"path": "."}), (".*", Anything)]
    web.Application(routes).listen(int(sys.argv[1]), "127.0.0.1")
    await asyncio.Event().wait()


asyncio.run(main())
