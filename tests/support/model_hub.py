"""A stand-in for Hugging Face's hub, which sends each download on to a storage host as the real one does."""

import hashlib

from .extra_packages import installed
from .internet import Handler

HUB, STORAGE = "huggingface.co", "cas-bridge.xethub.hf.co"


def client():
    """Return a folder from which the real huggingface_hub can be imported."""
    return installed("huggingface_hub", "filelock", "fsspec")


def content_of(path):
    return path.encode() * 1000


class Hub(Handler):
    def do_HEAD(self):
        self.do_GET()

    def answer(self, body):
        data = content_of(self.path.rpartition("/")[2])
        if "/resolve/" not in self.path:
            return self.reply(data)
        digest = hashlib.sha256(data).hexdigest()
        facts = {"X-Repo-Commit": "c" * 40, "X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
        return self.reply(b"", {**facts, "Location": f"https://{STORAGE}/{self.path.rpartition('/')[2]}"}, 302)


def downloads(server):
    return [seen["path"][1:] for seen in server.seen if seen["method"] == "GET" and seen["headers"]["host"] == STORAGE]
