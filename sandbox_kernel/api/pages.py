"""The pages that stand in for a preview."""

from html import escape

_STYLE = (
    ":root{color-scheme:light dark}body{font:14px/1.5 system-ui,sans-serif;max-width:36em;margin:18vh auto 0;"
    "padding:0 1.5em}h1{font-size:1.25em}p{opacity:.75}"
)


def page(title: str, *paragraphs: str, retry: bool = False) -> str:
    refresh = '<meta http-equiv="refresh" content="1">' * retry
    body = "".join("<p>" + _with_code(escape(text)) + "</p>" for text in paragraphs)
    head = f'<meta charset="utf-8">{refresh}<title>{escape(title)}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{escape(title)}</h1>{body}'


def _with_code(text: str) -> str:
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(text.split("`")))


NO_PREVIEW = page(
    "There is no such preview.",
    "It has been ended, its time is up, or its sandbox has gone. Run `%sandbox preview PORT` for a new one.",
)
