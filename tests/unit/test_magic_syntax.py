"""Where a magic's options end and its text begins."""

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.operations import grammar
from sandbox_kernel.magics import syntax


def read(line):
    return syntax.read(*syntax.find_verb(grammar(), line), None, [])


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ('git commit "Fix it" --files f', {"message": "Fix it", "files": ["f"]}),
        ("git commit --files f Don't use -x", {"message": "Don't use -x", "files": ["f"]}),
        ('exec "a b" --cwd c', {"command": '"a b" --cwd c'}),
    ],
)
def test_a_message_may_be_quoted_and_a_command_is_taken_as_it_is(line, fields):
    assert read(line) == fields


def test_an_option_is_never_taken_for_part_of_a_message():
    with pytest.raises(SandboxError, match="an option is inside its message"):
        read("git commit Fix --files f")


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("net log    # where each cell's code --connected", {}),
        ("net revoke a.test # and not b.test", {"rules": ["a.test"]}),
        ("read #draft#", {"path": "#draft#"}),
        ("read '#'", {"path": "#"}),
        ("ls #", {"path": "#"}),
        ("mv # other", {"source": "#", "target": "other"}),
        ("read -- #", {"path": "#"}),
        ("write notes.md # Title", {"path": "notes.md", "content": "# Title"}),
    ],
)
def test_a_comment_may_follow_unless_the_rest_is_text(line, fields):
    assert read(line) == fields


@pytest.mark.parametrize(("written", "meant"), [("", True), ("=true", True), ("=False", False), ("=2", "2")])
def test_a_flag_may_be_given_its_value(written, meant):
    assert read(f"rm --recursive{written} old")["recursive"] == meant
