"""CSS that loads nothing, and applies only inside one element."""

import re
from collections.abc import Iterable
from typing import Any

ID_PREFIX = "sandbox-"
"""Keeps a guest's ids apart from the page's own, which scripts and styles look up."""

MAX_VALUE_LENGTH = 10_000
_MAX_DEPTH = 20
# Only functions that are known not to fetch. `image-set("…")` does, with no url() in sight.
_FUNCTIONS = re.compile(
    r"rgba?|hsla?|hwb|(ok)?(lab|lch)|color(-mix)?|light-dark|var|calc|min|max|clamp|minmax|repeat|fit-content"
    r"|(-webkit-|-moz-)?(repeating-)?(linear|radial|conic)-gradient|(translate|scale|rotate|skew)[xyz]?|matrix"
    r"|counters?|cubic-bezier|steps|blur|brightness|contrast|grayscale|invert|opacity|saturate|drop-shadow|rect"
)
# Anchors tie a box to elements outside its container, and view transitions lift it above the page.
_PAGE_WIDE = re.compile(r"anchor|view-transition|behavior|binding")


def declarations(text: str) -> str:
    """For a `style` attribute."""
    import tinycss2

    return _declarations(tinycss2.parse_blocks_contents(text, skip_comments=True, skip_whitespace=True))


def stylesheet(text: str, scope: str) -> str:
    """With every selector put under `scope`. Safe to write inside a <style> element."""
    import tinycss2

    rules = tinycss2.parse_stylesheet(text, skip_comments=True, skip_whitespace=True)
    return _rules(rules, scope, 0).replace("<", "\\3c ")


def is_inert(text: str) -> bool:
    """Whether a property's value loads nothing."""
    import tinycss2

    return len(text) < MAX_VALUE_LENGTH and _inert(tinycss2.parse_component_value_list(text), 0)


def _rules(rules: Iterable[Any], scope: str, depth: int) -> str:
    import tinycss2

    kept = []
    for rule in rules:
        if rule.type == "qualified-rule" and (selectors := _selectors(rule.prelude, scope)):
            body = tinycss2.parse_blocks_contents(rule.content, skip_comments=True, skip_whitespace=True)
            kept.append(f"{selectors}{{{_declarations(body)}}}")
        elif rule.type == "at-rule" and rule.lower_at_keyword == "media" and rule.content and depth < 3:
            condition = tinycss2.serialize(rule.prelude)
            if re.fullmatch(r"[\w\s(),:.-]*", condition):
                inner = tinycss2.parse_rule_list(rule.content, skip_comments=True, skip_whitespace=True)
                kept.append(f"@media {condition}{{{_rules(inner, scope, depth + 1)}}}")
    return "\n".join(kept)


def _selectors(prelude: list[Any], scope: str) -> str:
    import tinycss2

    if not _well_formed(prelude, 0):
        return ""
    groups: list[list[Any]] = [[]]
    for token in prelude:
        if token == ",":
            groups.append([])
        else:
            groups[-1].append(
                tinycss2.ast.HashToken(0, 0, ID_PREFIX + token.value, True) if token.type == "hash" else token
            )
    scoped = []
    for selector in (tinycss2.serialize(group).strip() for group in groups):
        if selector.lower() in (":root", "html", "body"):
            scoped.append(scope)
        # One that began with + or ~ would select beside the scope rather than within it.
        elif re.match(r"[\w.#*:\[]", selector):
            scoped.append(f"{scope} {selector}")
    return ",".join(scoped)


def _declarations(items: Iterable[Any]) -> str:
    return ";".join(
        item.serialize()
        for item in items
        if item.type == "declaration" and not _PAGE_WIDE.search(item.lower_name) and _inert(item.value, 0)
    )


def _inert(tokens: list[Any], depth: int) -> bool:
    if not _well_formed(tokens, depth):
        return False
    for token in tokens:
        if token.type == "url" and not token.value.startswith("data:image/"):
            return False
        if token.type == "function" and token.lower_name == "url":
            if [part.type for part in token.arguments] != ["string"] or token.arguments[0].value[:11] != "data:image/":
                return False
        elif token.type == "function" and not _FUNCTIONS.fullmatch(token.lower_name):
            return False
        if not _inert(_children(token), depth + 1):
            return False
    return True


def _well_formed(tokens: list[Any], depth: int) -> bool:
    """Nothing that a browser might end or recover from at another place than our parser did."""
    return depth < _MAX_DEPTH and all(
        token.type not in ("error", "{} block")
        and token not in (";", "\\")
        and _well_formed(_children(token), depth + 1)
        for token in tokens
    )


def _children(token: Any) -> list[Any]:
    return list(getattr(token, "arguments", None) or getattr(token, "content", None) or ())
