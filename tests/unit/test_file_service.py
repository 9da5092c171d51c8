"""The spelling of names, and the gateway's end of the file service against an agent that is faulty."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel import SandboxError
from sandbox_kernel.gateway.box.guest_files import GuestFiles
from sandbox_kernel.hostfs.safe_dir import SafeDir
from sandbox_kernel.wire import records
from sandbox_kernel.wire.filenames import escape_filename, unescape_filename
from tests.support.files import contents, refused

END = {"truncated": False}


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([b"\\", b"x", b"5c", b"ff", b"\\x", b"\xc3", b"\xa9"]) | st.binary(max_size=3)))
def test_every_name_survives_json(parts):
    name = b"".join(parts)
    assert unescape_filename(json.loads(json.dumps(escape_filename(name), ensure_ascii=False).encode())) == name


@pytest.mark.parametrize("name", ["é\n", r"a\b", r"\x41", r"\x2f", r"\x00", r"\xFF"])
def test_ordinary_text_stands_for_itself(name):
    assert (escape_filename(name.encode()), unescape_filename(name)) == (name, name.encode())


class ScriptedLink:
    def __init__(self, replies):
        self.has_failed, self._replies = False, iter(replies)

    async def open(self, service, request):
        return SimpleNamespace(close=lambda: None)

    async def read_record(self, channel):
        reply = next(self._replies)
        return (records.STDOUT, reply) if isinstance(reply, bytes) else (records.JSON, json.dumps(reply).encode())

    def fail(self, error):
        self.has_failed = True

    def lost(self):
        return SandboxError("sandbox_lost", "It stopped.", "Try again.")


def guest_that_says(*replies):
    return GuestFiles(ScriptedLink(replies), SimpleNamespace(workspace=SimpleNamespace(cwd="/workspace")))


def entry(path, kind="file", **changes):
    return {"entry": {"path": path, "kind": kind, "size": 3, "mode": 0o644, "modified": 0, "target": None, **changes}}


def test_a_sound_listing_is_taken():
    files = guest_that_says(entry("d", "folder"), entry("d/a"), entry("b"), {"unreadable": "d"}, END)
    found, truncated = asyncio.run(files.walk(".", depth=2, limit=3))
    assert (list(found), found["d"].unreadable, truncated) == (["d", "d/a", "b"], True, False)


@pytest.mark.parametrize(
    "replies",
    [
        *([entry(path)] for path in ("", ".", "..", "../a", "/a", "a/", "d/a", "a\0", "\udcff")),
        [entry("d", "folder"), entry("d/..", "folder")],
        [entry("d", "link", target="/"), entry("d/a")],
        [entry("d", "folder"), entry("d")],
        [entry("d", "folder"), entry("d/e", "folder"), entry("d/e/deep")],
        [entry(name) for name in "abcd"],
        *([entry("a", **bad)] for bad in ({"size": -1}, {"mode": 1 << 20}, {"modified": 1 << 63}, {"kind": "device"})),
        [{"unreadable": "none"}],
        [{}],
        [b"bytes"],
    ],
    ids=ascii,
)
def test_a_listing_that_breaks_the_rules_ends_the_box(replies):
    files = guest_that_says(*replies, END)
    with refused("sandbox_lost"):
        asyncio.run(files.walk(".", depth=2, limit=3))
    assert files.connection.has_failed


def test_a_file_has_exactly_the_size_that_was_announced():
    async def read(*pieces):
        async with guest_that_says(entry(""), *pieces).read("a") as (_, stream):
            return [piece async for piece in stream]

    assert asyncio.run(read(b"1", b"23", b"more")) == [b"1", b"23"]
    for pieces in ([b"1234"], [b"1", {}], [b""]):
        with refused("sandbox_lost"):
            asyncio.run(read(*pieces))


def test_a_guests_failure_is_put_in_our_own_words():
    with refused("file_error", r"/\x1b[2J{0} could not be used: Input/output error."):
        asyncio.run(guest_that_says({"errno": "\x1b[31m", "path": "/\x1b[2J{0}"}).stat("a"))


def test_a_draft_does_not_replace_what_appeared_meanwhile(tmp_path):
    with SafeDir(str(tmp_path.resolve())) as tree:
        draft = tree.atomic_file("a", 0o644, 0)
        draft.write(b"theirs")
        (tmp_path / "a").write_text("mine")
        with pytest.raises(FileExistsError):
            draft.commit(None)
        draft.close()
    assert contents(tmp_path) == {"a": b"mine"}
