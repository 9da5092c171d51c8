"""Wildcards under which anybody can get a name."""

import functools
from typing import Any

from .rules import Rule


def is_broad(rule: Rule) -> bool:
    """By the Public Suffix List, which has shared hosting as well as the registries' own suffixes."""
    if not isinstance(rule.target, str) or not rule.target.startswith("*"):
        return False
    # An unknown suffix of one label, such as "corp", is a company's own.
    return rule.target == "*" or _suffixes().publicsuffix(f"x{rule.target[1:]}") in (
        rule.target[2:],
        f"x{rule.target[1:]}",
    )


@functools.cache
def _suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList(accept_unknown=False)
