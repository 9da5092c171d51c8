"""Telling a download from an upload, for the hosts that only a preset allows.

A download is a GET or a HEAD with no body. A few read-only queries use POST. Those pass only when their path, type and
body are all as their protocol has them, so that no server can take one for an upload.
"""

import re
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

import msgspec

from .secrets import CREDENTIAL_HEADERS

MAX_QUERY_BYTES = 4 << 20
"""The largest body of a read-only POST, packed or unpacked. A Git fetch of 80,000 branches and tags fits."""

_JSON = b"application/json"
_FORM = b"application/x-www-form-urlencoded"
_GIT_LINE = re.compile(
    rb"(command=(ls-refs|fetch|object-info|bundle-uri)|(agent|object-format|session-id|server-option|promisor-remote)=.*"
    rb"|(want|want-ref|have|oid|shallow|deepen|deepen-since|deepen-not|filter|ref-prefix|packfile-uris) .*"
    rb"|done|peel|symrefs|unborn|size|thin-pack|no-progress|include-tag|ofs-delta|deepen-relative|sideband-all"
    rb"|wait-for-done)\n?"
)
_DOWNLOAD_HEADERS = re.compile(
    rb"accept(-.*)?|if-.*|range|cache-control|pragma|user-agent|referer|expect|git-protocol|x-github-api-version"
    rb"|content-(length|type|encoding)|transfer-encoding|npm-(command|scope|session|auth-type|in-ci)"
    rb"|x-hf-download-counter|x-xet-session-id|x-amzn-trace-id"
)
_LOGIN_HEADERS = {*(name.encode() for name in CREDENTIAL_HEADERS), b"cookie", b"x-jfrog-art-api"}


class NotADownload(Exception):
    """A request that could write to the server. The message names it, as in "a PUT request"."""


@dataclass(frozen=True)
class Query:
    """One kind of read-only POST."""

    path: bytes
    """A regular expression for the whole path."""
    content_types: Collection[bytes]
    is_read_only: Callable[[bytes], object]
    """The check of the unpacked body. It may raise msgspec.DecodeError instead of returning a false value."""
    preset: str | None = None
    """The only preset whose hosts accept this query, or None for any."""


class _LfsBatch(msgspec.Struct):
    operation: str


def _is_git_fetch(body: bytes) -> bool:
    """Check that the body is only packet lines that a fetch sends. See gitprotocol-pack and gitprotocol-v2."""
    position = 0
    while position < len(body):
        if not re.fullmatch(rb"[0-9a-f]{4}", prefix := body[position : position + 4]):
            return False
        length = int(prefix, 16)
        is_separator = length < 3
        if not is_separator and not _GIT_LINE.fullmatch(body, position + 4, position + length):
            return False
        position += max(length, 4)
    return position == len(body)


def _is_lfs_download(body: bytes) -> bool:
    """Check a Git LFS batch. Parsers disagree about a key that is given twice, so "upload" may appear nowhere."""
    return msgspec.json.decode(body, type=_LfsBatch).operation == "download" and not re.search(rb'"upload"|\\u00', body)


def _is_json_object(body: bytes) -> bool:
    msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    return True


def _is_paths_query(body: bytes) -> bool:
    """Check Hugging Face's question about a repository's files, which its clients send as a form or as JSON."""
    return all(field.startswith((b"paths=", b"expand=")) for field in body.split(b"&")) or _is_json_object(body)


LFS_BATCH = Query(rb".*/objects/batch", [b"application/vnd.git-lfs+json"], _is_lfs_download)
_QUERIES = (
    Query(rb".*/git-upload-pack", [b"application/x-git-upload-pack-request"], _is_git_fetch),
    LFS_BATCH,
    Query(rb".*/-/npm/v1/security/(advisories/bulk|audits|audits/quick)", [_JSON], _is_json_object, "@npm"),
    Query(rb".*/api/[a-z]+/([^/]+/){1,2}paths-info(/[^/]+)?", [_FORM, _JSON], _is_paths_query, "@huggingface"),
)


def check_head(method: bytes, target: bytes, headers: Mapping[bytes, bytes], presets: Collection[str]) -> Query | None:
    """Raise NotADownload unless this request only reads. Return the Query whose body must still be checked, if any.

    The names and values of `headers` are in lower case. `presets` are those that allow the host.
    """
    path, has_parameters, parameters = target.partition(b"?")
    parameters = unquote_to_bytes(parameters).lower()
    if b"websocket" in headers.get(b"upgrade", b""):
        raise NotADownload("a WebSocket")
    if re.search(rb"(^|[&;])service=git-receive-pack", parameters) or path.endswith(b"/git-receive-pack"):
        raise NotADownload("a Git push")
    if method in (b"GET", b"HEAD"):
        if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)):
            raise NotADownload(f"a {method.decode()} request with a body")
        if re.search(rb"(^|[&;])_method=", parameters):
            raise NotADownload(f"a {method.decode()} request that asks for another method")
        return None
    content_type = re.sub(rb"\s*;\s*charset=[\w-]+$", b"", headers.get(b"content-type", b""))
    is_plain_path = not has_parameters and not re.search(rb"(^|/)\.\.(/|$)|[\\;#]", unquote_to_bytes(path))
    if method == b"POST" and is_plain_path:
        for query in _QUERIES:
            applies = query.preset in (None, *presets)
            if applies and content_type in query.content_types and re.fullmatch(query.path, path):
                return query
    raise NotADownload(f"a {method.decode()[:20]} request")


def check_body(query: Query, body: bytes | None, encoding: bytes) -> None:
    """Raise NotADownload unless the body fits the query. A body of None was too large to read."""
    too_large = NotADownload(f"a POST request of more than {MAX_QUERY_BYTES >> 20} MiB")
    if body is None:
        raise too_large
    try:
        if encoding not in (b"", b"identity"):
            unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
            body = unpacker.decompress(body, MAX_QUERY_BYTES)
            if unpacker.unconsumed_tail:
                raise too_large
            if unpacker.unused_data:
                raise zlib.error("data follows the compressed body")
        if query.is_read_only(body):
            return
    except (zlib.error, msgspec.DecodeError, RecursionError):
        pass
    raise NotADownload("a Git LFS upload" if query is LFS_BATCH else "a POST request")


def is_download_header(name: bytes) -> bool:
    """Return True for a lowercase header name that downloads need. Any other could carry some server's login."""
    return _DOWNLOAD_HEADERS.fullmatch(name) is not None


def is_login_header(name: bytes) -> bool:
    """Return True for a lowercase header name that is known to carry a login."""
    return name in _LOGIN_HEADERS
