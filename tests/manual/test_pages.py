"""Rules about every page: its blocks are run, and its links lead somewhere."""

import collections
import itertools
import re
import tomllib
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import snippets
from tests.support.snippets import DOCS

NOT_RUN = {
    "explanation/architecture.md": {"provisioner   CLI": "a diagram"},
    "how-to/panel.md": {"scripts/build-panel": "it rewrites the committed bundle, and scripts/check runs it"},
    "explanation/performance.md": {
        "scripts/benchmark": "it takes minutes",
        "scripts/load": "test_load.py runs it at its smallest",
    },
}
"""By how each block begins, why no test can take it."""

every_page = pytest.mark.parametrize("page", snippets.pages())


def inline(path):
    """Each run of text, as tokens, with the kind of the block that holds it."""
    tokens = MarkdownIt().enable("table").parse(path.read_text())
    return [(before.type, token.children) for before, token in itertools.pairwise(tokens) if token.children]


def anchors(path):
    """As GitHub makes them."""
    titles = ("".join(token.content for token in run) for kind, run in inline(path) if kind == "heading_open")
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(path):
    """Each within the checkout, with the file and the anchor that it names."""
    targets = (token.attrs.get("href") or token.attrs.get("src") for _, run in inline(path) for token in run)
    for url in (urlsplit(unquote(target)) for target in targets if target):
        if not url.scheme:
            yield url.geturl(), (path.parent / (url.path or path.name)).resolve(), url.fragment


def broken_links(path):
    return [text for text, file, anchor in links(path) if not file.exists() or (anchor and anchor not in anchors(file))]


@every_page
def test_every_block_is_run_by_a_test(page):
    blocks, excused = snippets.blocks(page), NOT_RUN.get(page, {})
    left = [blocks[handle] for handle in snippets.unused(page)]
    assert [text for text in left if not text.startswith(tuple(excused))] == []
    assert [start for start in excused if not any(text.startswith(start) for text in left)] == []


def test_a_snippet_that_no_test_takes_is_noticed(tmp_path):
    (tmp_path / "test_one.py").write_text(
        "snippet('admin/hub.md', 'root')\nsnippet('other.md', 'hub')  # snippet('admin/hub.md', 'hub')"
    )
    assert set(snippets.blocks("admin/hub.md")) - set(snippets.unused("admin/hub.md", tmp_path)) == {"root"}


@every_page
def test_every_link_resolves(page):
    assert broken_links(DOCS / page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# A `company`'s proxy\n\n```\n# Comment\n```\n")
    (tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#a-companys-proxy) [c](https://example.org) [d](#gone) ![e](gone.png)\n\n"
        "| [f](other.md#comment) |\n|---|\n"
    )
    assert broken_links(tmp_path / "page.md") == ["#gone", "gone.png", "other.md#comment"]


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [(DOCS / "../README.md").resolve()]
    while waiting:
        if (path := waiting.pop()) not in reached and path.suffix == ".md" and path.exists():
            reached.add(path)
            waiting += [file for _, file, _ in links(path)]
    assert [page for page in snippets.pages() if (DOCS / page).resolve() not in reached] == []


def test_the_extras_that_readers_are_told_to_install_exist():
    extras = tomllib.loads((DOCS / "../pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join((DOCS / page).read_text() for page in snippets.pages())
    named = set(",".join(re.findall(r"pip install '[\w.-]+\[([\w,]+)\]'", text)).split(","))
    assert {"mcp", "ssh"} <= named <= extras.keys()
