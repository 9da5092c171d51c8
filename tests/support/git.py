"""A Git host: the real `git http-backend`, over TLS, for those who have its token.

host = GitHost(internet)                     # before internet.configure(…)
url = host.create("app", {"a.py": "x = 1"})  # https://git.example.test/app.git
host.git("app", "show", "main:a.py")
"""

import base64
import os
import subprocess
import tempfile
from pathlib import Path

from .internet import Handler

TOKEN = "canary-git-token-5f1c"

_ENV = {
    "PATH": os.defpath,
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Upstream"),
    **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "upstream@example.test"),
}


def git(folder, *arguments):
    """Run the host's Git with none of the machine's settings."""
    done = subprocess.run(["git", "-C", folder, *arguments], env=_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class GitHost:
    """A Git server that accepts its token with any user name.

    The repositories in `public` can be read without it. `logins` records each login that was tried.
    """

    def __init__(self, internet, name="git.example.test", token=TOKEN):
        self.name, self.token, self.public, self.logins = name, token, set(), []
        self.root = internet.world.root / name
        self.root.mkdir()
        self.server = internet.api(f"{name}:443", handler=_Backend)
        self.server.host = self

    def create(self, repository, files=None, public=False):
        """Create a repository with the branch main, and return its URL. With no files, it has no commit."""
        git(self.root, "init", "--bare", "--initial-branch=main", f"{repository}.git")
        if files:
            self.commit(repository, files)
        if public:
            self.public.add(repository)
        return f"https://{self.name}/{repository}.git"

    def commit(self, repository, files, branch="main"):
        """Add a commit as another user would, and return its id. A new branch begins at main."""
        with tempfile.TemporaryDirectory(dir=self.root) as clone:
            git(clone, "clone", self.root / f"{repository}.git", ".")
            git(clone, "checkout", *([] if self.git(repository, "branch", "--list", branch) else ["-B"]), branch)
            for name, text in files.items():
                Path(clone, name).parent.mkdir(parents=True, exist_ok=True)
                Path(clone, name).write_text(text)
            git(clone, "add", "--all")
            git(clone, "commit", "--message", f"Write {', '.join(files)}")
            git(clone, "push", "origin", branch)
            return git(clone, "rev-parse", "HEAD")

    def git(self, repository, *arguments):
        return git(self.root / f"{repository}.git", *arguments)


class _Backend(Handler):
    def answer(self, body):
        host, (path, _, query) = self.server.host, self.path.partition("?")
        body = body or b"".join(self._chunks())
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        host.logins += [login] if login else []
        is_open = path[1:].partition(".git/")[0] in host.public and "git-receive-pack" not in self.path
        if not is_open and login.partition(":")[2] != host.token:
            self.reply(b"", {"WWW-Authenticate": 'Basic realm="git"'}, 401)
            return
        variables = {
            "GIT_PROJECT_ROOT": str(host.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        done = subprocess.run(["git", "http-backend"], input=body, env=_ENV | variables, capture_output=True)
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.reply(content, headers, int(headers.pop("Status", "200")[:3]))

    def _chunks(self):
        """Read a chunked body, which Git sends for more than 1 MiB."""
        size = self.headers.get("Transfer-Encoding") == "chunked"
        while size:
            size = int(self.rfile.readline(), 16)
            yield self.rfile.read(size + 2)[:size]
