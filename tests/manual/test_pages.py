"""Rules about every page: its blocks are run, and its links lead somewhere."""

import collections
import itertools
import re
import subprocess
import sys
import tomllib
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import snippets
from tests.support.snippets import DOCS

NOT_RUN = {
    "explanation/architecture.md": {"provisioner   CLI": "a diagram"},
    "explanation/performance.md": {"scripts/benchmark": "it takes minutes"},
}
"""The blocks that no test can run, by page and by their first words, each with the reason."""

every_page = pytest.mark.parametrize("page", snippets.pages())


def inline(path):
    """Return the tokens of each run of text in a page, with the kind of block that holds it."""
    tokens = MarkdownIt().enable("table").parse(path.read_text())
    return [(before.type, token.children) for before, token in itertools.pairwise(tokens) if token.children]


def anchors(path):
    """Return the anchors of a page's headings, as GitHub makes them."""
    titles = ("".join(token.content for token in run) for kind, run in inline(path) if kind == "heading_open")
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(path):
    """Yield each link of a page that stays within the checkout, with the file and the anchor that it names."""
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


@pytest.mark.parametrize(
    "page", [*snippets.pages(), "../CONTRIBUTING.md", "../CHANGELOG.md", "../benchmarks/README.md"]
)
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


def test_every_page_that_the_source_names_exists():
    command = ["git", "grep", "-hoE", r"\bdocs/[a-z/-]+\.md", "--", ":!tests", ":!*.md"]
    named = set(subprocess.check_output(command, cwd=DOCS.parent, text=True).split())
    assert "docs/admin/containers.md" in named
    assert [name for name in named if not (DOCS.parent / name).exists()] == []


def check_references(folder):
    command = [sys.executable, DOCS.parent / "scripts/docs_reference.py", "--check", "--folder", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_generated_references_are_current():
    checked = check_references(DOCS / "reference")
    assert (checked.returncode, checked.stderr) == (0, "")


def test_a_stale_or_missing_reference_is_noticed(tmp_path):
    (tmp_path / "cli.md").write_text("# Command line\n")
    checked = check_references(tmp_path)
    assert checked.returncode == 1
    assert "out of date: sdk.md, cli.md, settings.md, mcp.md." in checked.stderr
    assert (tmp_path / "cli.md").read_text() == "# Command line\n"


def test_the_extras_that_readers_are_told_to_install_exist():
    extras = tomllib.loads((DOCS / "../pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join((DOCS / page).read_text() for page in snippets.pages())
    named = set(",".join(re.findall(r"pip install '[\w.-]+\[([\w,]+)\]'", text)).split(","))
    assert {"mcp", "ssh"} <= named <= extras.keys()
