"""TeX. MathJax runs in the page itself, on LaTeX outputs and on the text of HTML and of widgets' labels."""

import re

_DELIMITERS = ("$", "\\(", "\\[", "\\begin", "\\ref", "\\eqref")
_STEP = 1 << 16
# These set links, styles, ids or attributes, or load more commands.
_UNSAFE = re.compile(
    r"\\(?=(href|style|class|cssId|data|mmlToken|bbox|fcolorbox|unicode|require|setOptions|includegraphics)(?![A-Za-z]))"
)


def defuse(text: str) -> str:
    """Break those commands with an invisible character, in text that MathJax would look at."""
    if not any(delimiter in text for delimiter in _DELIMITERS):
        return text
    # In pieces, since a regular expression holds the interpreter's lock until it is done.
    pieces, start = [], 0
    while (end := text.find("\\", start + _STEP)) > 0:
        pieces.append(text[start:end])
        start = end
    return "".join(_UNSAFE.sub("\\\\\u2060", piece) for piece in (*pieces, text[start:]))
