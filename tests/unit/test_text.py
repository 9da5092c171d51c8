"""Text from guests is safe to show, and bounded."""

import pytest

from sandbox_kernel.text import HeadTailBuffer, TailBuffer, printable, quoted


def test_control_characters_are_spelled_out_and_long_text_is_cut():
    assert printable("é \x1b[2J\0\r\n\x9b\u202e\ud800") == r"é \x1b[2J\x00\r\n\x9b\u202e\ud800"
    assert printable("a\n\tb", keep="\n") == "a\n\\tb"
    assert (printable("abc", 3), printable("abcd", 3)) == ("abc", "abc…")
    assert quoted("x" * 201) == f"'{'x' * 200}…'"


def test_a_tail_keeps_the_last_bytes_and_lines():
    tail = TailBuffer(12)
    for data in (b"x" * 100, b"one\ntwo\n", b"\x1b\xff\n"):
        tail.add(data)
    assert (tail.text(), tail.text(lines=2)) == ("xone\ntwo\n\\x1b\ufffd", "two\n\\x1b\ufffd")


@pytest.mark.parametrize("step", [1, 3, 5000])
@pytest.mark.parametrize(
    ("text", "shown"),
    [("", ""), ("abcéfgh", "abcéfgh"), ("head" + "-" * 1234 + "tail", "head\n[… 1,234 bytes cut …]\ntail")],
    ids=["empty", "at the limit", "over the limit"],
)
def test_both_ends_are_kept_however_the_bytes_arrive(text, shown, step):
    ends, data = HeadTailBuffer(8), text.encode()
    for start in range(0, len(data), step):
        ends.add(data[start : start + step])
    assert ends.text() == shown
