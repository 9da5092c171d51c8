"""TeX. MathJax runs in the page itself, on LaTeX outputs and on the text of HTML and of widgets' labels."""

import re

_DELIMITER = re.compile(r"\$|\\[(\[]|\\begin|\\(eq)?ref")
# These set links, styles, ids or attributes, or load more commands.
_UNSAFE = re.compile(
    r"\\(?=(href|style|class|cssId|data|mmlToken|bbox|unicode|require|setOptions|includegraphics)(?![A-Za-z]))"
)


def defuse(text: str) -> str:
    """Break those commands with an invisible character, in text that MathJax would look at."""
    return _UNSAFE.sub("\\\\\u2060", text) if _DELIMITER.search(text) else text
