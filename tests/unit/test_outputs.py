"""The output filter's parts: the sanitiser, the budget, a frame's sources, what a huge message leaves, the renderer."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from html import escape
from html.parser import HTMLParser

import psutil
import pytest
import tinycss2
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.gateway.relay.backlog import Backlog, Overflow
from sandbox_kernel.gateway.relay.messages import BadMessage, Message, Signer, TruncatedMessage, salvage
from sandbox_kernel.outputs import budget, bundles, renderer, sanitizer
from sandbox_kernel.outputs.budget import OutputBudget
from sandbox_kernel.outputs.bundles import FilterContext, OutputTooLarge, filter_output
from sandbox_kernel.outputs.renderer import Renderer
from sandbox_kernel.policy.browser import content_sources
from sandbox_kernel.policy.hosts import parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy
from sandbox_kernel.policy.rules import Rule, parse_entry
from tests.support.waiting import eventually

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def joined(*pieces, most=8):
    choices = [st.just(piece) if isinstance(piece, str) else piece for piece in pieces]
    return st.lists(st.one_of(choices), min_size=1, max_size=most).map("".join)


def words(text):
    return st.sampled_from(text.split())


REMOTE = "//remote.test/x"
LOADS = [f"url({REMOTE})", f"URL('{REMOTE}')", f"\\75rl({REMOTE})", f"image-set('{REMOTE}' 1x)", f"src('{REMOTE}')"]
NOISE = words("""; { } ( ) [ ] " ' \\ /* */ , < </style> !important""") | st.sampled_from([" ", "\n"])
VALUES = joined("red", st.sampled_from(LOADS), st.sampled_from(LOADS).map("var(--a, {})".format), NOISE, most=2)
DECLARATIONS = joined(st.builds("{}:{};".format, words("color background --a anchor-name"), VALUES), most=3)
SELECTORS = joined(words("p #main .a * body :root ~ + > , & :is(a,b) [a=b]"), " ", NOISE, most=3)
RULES = st.builds("{}{{{}}}".format, SELECTORS, DECLARATIONS)
SHEETS = joined(RULES, RULES.map("@media print{{{}}}".format), f"@import '{REMOTE}';", "@font-face{src:url(x)}", most=3)
ADDRESSES = st.sampled_from(
    [REMOTE, f"https:{REMOTE}", "javascript:x", " JAVA\tscript:x", "\\\\remote.test", "/api", "../x", "a.png", "data:,"]
)
ATTRIBUTES = joined(
    st.builds(' {}="{}"'.format, words("src href srcset poster background action"), ADDRESSES),
    DECLARATIONS.map(lambda text: f' style="{escape(text)}"'),
    words("onerror=x id=main name=x class=jp-Cell type=password data-commandlinker-command=x").map(" {}".format),
    most=3,
)
TAGS = words("a img p div input video table script style svg math iframe form noscript template base meta")
PAGES = joined(
    st.builds("<{}{}>".format, words("a img input video div") | TAGS, ATTRIBUTES),
    TAGS.map("</{}>".format),
    SHEETS.map("<style>{}</style>".format),
    words('text < > " <!-- --> <![CDATA[ </div></div>'),
)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))


def loads(tokens):
    return any(
        token.type == "url"
        or (token.type == "function" and token.lower_name in ("url", "image-set", "src"))
        or loads(getattr(token, "arguments", None) or getattr(token, "content", None) or ())
        for token in tokens
    )


def selectors(rules):
    for rule in rules:
        if rule.type == "at-rule":
            assert rule.lower_at_keyword == "media"
            yield from selectors(tinycss2.parse_rule_list(rule.content, skip_whitespace=True))
        else:
            yield from "".join("\0" if token == "," else token.serialize() for token in rule.prelude).split("\0")


@seeded
@given(PAGES)
def test_sanitised_html_runs_nothing_loads_nothing_and_stays_in_its_box(source):
    page = sanitizer.sanitize_html(source, links=False)
    assert page.startswith('<div style="contain:paint')
    depth = 0
    for found in list(re.finditer(r"</?div\b", re.sub(r'(?s)<style>.*?</style>|="[^"]*"', "", page)))[:-1]:
        depth += -1 if "/" in found[0] else 1
        assert depth > 0
    for tag, attributes in Parsed(page).elements:
        assert tag in ("a", "img", "p", "div", "input", "video", "table", "style")
        assert attributes.keys() <= {"src", "href", "style", "id", "class", "type", "target", "rel"}
        assert {attributes.get("src"), attributes.get("href")} <= {None, "a.png"}
        assert attributes.get("id") != "main" and "jp-Cell" not in attributes.get("class", "")
        assert tag != "input" or attributes["type"] == "checkbox"
        assert not loads(tinycss2.parse_component_value_list(attributes.get("style", "")))


@seeded
@given(SHEETS)
def test_a_style_sheet_loads_nothing_and_selects_only_inside_its_scope(source):
    sheet = sanitizer.sanitize_stylesheet(source, ".scope")
    assert "<" not in sheet
    assert not loads(tinycss2.parse_component_value_list(sheet))
    for selector in selectors(tinycss2.parse_stylesheet(sheet, skip_whitespace=True)):
        assert re.fullmatch(r"(?s)\.scope( [^~+\s].*)?", selector)


def test_ordinary_html_and_css_are_kept():
    body = '<p class="note" style="color:rgb(1,2,3)"><img src="plots/a.png"><img src="data:image/png;base64,AA"></p>'
    assert body in sanitizer.sanitize_html(body, links=False)
    assert sanitizer.sanitize_stylesheet(
        "body, #t td {color:red; anchor-name:--a} @media print {p {margin:calc(1px)}}", ".s"
    ) == (".s,.s #sandbox-t td{color:red}\n@media  print {.s p{margin:calc(1px)}}")
    assert [sanitizer.is_inert_css(value) for value in ("url(data:image/png,A)", *LOADS)] == [
        True,
        *[False] * len(LOADS),
    ]
    assert ["href" in sanitizer.sanitize_html('<a href="https://a.test">', links) for links in (True, False)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("padding", [0, (1 << 16) - 3, 1 << 16])
def test_tex_commands_that_set_attributes_are_broken_wherever_they_are(padding):
    start = "$" + " " * padding
    assert (
        sanitizer.defuse_tex(start + r"\href{a}{\frac12}\fcolorbox$")
        == start + "\\\u2060href{a}{\\frac12}\\\u2060fcolorbox$"
    )


def test_the_budget_runs_out_refills_and_is_renewed():
    now = 0
    allowance = OutputBudget(lambda: now)
    assert sum(allowance.admits("stream", (1 << 20) - 1024) for _ in range(200)) == 128
    now += 1
    assert sum(allowance.admits("stream", 0) for _ in range(200)) == 64
    now += 10**6
    assert not allowance.admits("stream", budget.BURST)
    assert allowance.admits("stream", budget.BURST - 1024)
    allowance.renew()
    assert allowance.admits("stream", budget.BURST - 1024)


def test_errors_and_statuses_each_have_a_reserve_that_ends():
    allowance = OutputBudget(lambda: 0)
    allowance.admits("stream", budget.BURST - 1024)
    assert not allowance.admits("stream", 0)
    assert [allowance.admits("error", 60 << 20) for _ in range(2)] == [True, False]
    assert sum(allowance.admits("status", 0) for _ in range(5000)) == 4096


def test_each_ending_is_owed_once_and_only_to_a_real_request():
    allowance = OutputBudget(lambda: 0)
    allowance.renew("cell")
    asked = [("cell", "error"), ("cell", "error"), ("cell", "status"), ("made up", "error"), (None, "shell")]
    assert [allowance.owes(*pair) for pair in asked] == [True, False, True, False, False]


def rules(text):
    return [parse_entry(word) for word in text.split()]


@pytest.mark.parametrize(
    ("allow", "narrowing", "harmless"),
    [
        ("a.test", {"deny": rules("a.test")}, {"deny": rules("b.test a.test:80")}),
        ("a.test", {"deny": rules("*.test")}, {"deny": rules("*.a.test")}),
        ("*.a.test", {"deny": rules("x.a.test")}, {"deny": rules("a.test")}),
        ("*.a.test", {"deny": rules("*.x.a.test")}, {"deny": rules("*.b.test")}),
        ("*", {"deny": rules("10.0.0.0/8")}, {}),
        ("*.a.test", {"ceilings": [rules("x.a.test")]}, {"ceilings": [rules("*.test")]}),
        ("a.test", {"ceilings": [rules("*"), rules("a.test:80")]}, {"ceilings": [rules("*"), rules("a.test")]}),
        ("a.test", {"routes": {parse_endpoint("a.test:443"): None}}, {"routes": {parse_endpoint("a.test:80"): None}}),
    ],
)
def test_a_frame_gets_only_rules_that_hold_in_full(allow, narrowing, harmless):
    assert content_sources(NetworkPolicy(rules(allow), **narrowing)) == []
    assert content_sources(NetworkPolicy(rules(allow), **harmless)) == [f"https://{allow}:443"]


def test_a_frame_gets_no_address_mirror_or_plain_http():
    allow = [*rules("10.0.0.1 a.test:80 b.test:8443 c.test c.test:443"), Rule("mirror.test", 443, mirror=True)]
    assert content_sources(NetworkPolicy(allow)) == ["https://b.test:8443", "https://c.test:443"]


def remains_of(content, step=1 << 20, **options):
    data, remains = json.dumps(content, **options).encode(), TruncatedMessage()
    for start in range(0, len(data), step):
        remains.add(data[start : start + step])
    return remains


TEXTS = joined(st.text("aué😀\n\x1b/:,[] ", max_size=5), '"', "\\", '", "', '"ename": "Other"', most=4)


@seeded
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=3), st.integers(1, 50), st.booleans())
def test_a_short_error_remains_whole_however_it_arrives(value, traceback, step, compact):
    error = {"traceback": traceback, "evalue": value, "ename": "KeyError"}
    options = {"separators": (",", ":"), "ensure_ascii": False} if compact else {}
    assert remains_of(error, step, **options).content("error") == error


@pytest.mark.parametrize("shift", range(6))
def test_a_long_error_is_cut_between_escapes(shift):
    value = "x" * shift + "é" * 50_000
    kept = remains_of({"evalue": value, "ename": "Late"}).content("error")
    assert (kept["ename"], kept["evalue"]) == ("Late", value[: shift + (8000 - shift) // 6])


def sent(type, content, parent="cell"):
    return Message.make(type, content, {"msg_id": parent}, [b"route"]).frames(Signer("key"))


@pytest.mark.parametrize(
    ("type", "status", "then"),
    [("execute_reply", "ok", "ok"), ("execute_reply", "error", "error"), ("inspect_reply", "ok", "error")],
)
def test_a_huge_reply_still_answers_its_request(type, status, then):
    content = {"status": status, "data": "x" * 100_000, "execution_count": 7}
    whole = sent(type, content)
    for reply in (salvage(whole, TruncatedMessage()), salvage(whole[:-1], remains_of(content))):
        assert (reply.route, reply.parent, reply.type) == ([b"route"], {"msg_id": "cell"}, type)
        assert (reply.content["status"], reply.content["execution_count"], "data" in reply.content) == (then, 7, False)


def test_only_an_error_or_a_reply_with_a_small_head_is_salvaged():
    assert salvage(sent("error", {}), TruncatedMessage()).type == "error"
    for frames_ in (sent("stream", {}), sent("error", {}, "x" * 70_000), [b"route"]):
        assert salvage(frames_, TruncatedMessage()) is None
    with pytest.raises(BadMessage):
        salvage(sent("error", {})[:4], TruncatedMessage())


def test_a_full_backlog_drops_output_but_keeps_endings_and_then_stops_reading():
    megabyte = bytes(1 << 20)
    waiting = [[*sent(type, {}), megabyte] for type in ["stream"] * 200 + ["error", "status"] * 10]

    async def receive():
        if not waiting:
            raise EOFError
        return waiting.pop(0)

    async def main():
        backlog, types = Backlog(), []
        filling = asyncio.create_task(backlog.fill(receive))
        caught_up = []
        await asyncio.sleep(0)
        backlog.call_when_caught_up(lambda: caught_up.append("behind"))
        assert (len(waiting), caught_up) == (12, [])  # three more than the queue takes are in its tail
        with contextlib.suppress(EOFError):
            while True:
                try:
                    types.append(Message.parse(await backlog.receive(), Signer("key")).type)
                except Overflow:
                    types.append("cut")
        await filling
        backlog.call_when_caught_up(lambda: caught_up.append("ended"))
        assert caught_up == ["behind", "ended"]
        return types

    assert asyncio.run(main()) == ["stream"] * 127 + ["cut"] + ["error", "status"] * 10


@pytest.fixture
def parser():
    with contextlib.closing(Renderer()) as parser:
        yield parser


def parsing_processes():
    return [child for child in psutil.Process().children() if "serve_sanitizer" in "".join(child.cmdline())]


# The end tags close nothing, so the nesting is deeper than it looks, and a parser needs many seconds for it.
SLOW = "<div><!--</div>-->" * 60_000


def test_html_that_takes_too_long_is_given_up_and_the_next_is_shown(parser, monkeypatch):
    monkeypatch.setattr(renderer, "MAX_SECONDS", 1)
    assert sanitizer.classify(SLOW) == "static"
    assert parser.render(SLOW, False, False) == ("complex", "")
    assert parsing_processes() == []
    assert "<b>next</b>" in parser.render("<b>next</b>", False, False)[1]


def test_the_renderer_has_a_memory_limit_and_bounds_growth(parser):
    # A parser opens the unclosed element again in each paragraph.
    start = '<p><b title="' + "x" * 100_000 + '">'
    assert parser.render(start + "<p>x" * 2, False, True)[1].count("<b ") == 3
    (process,) = parsing_processes()
    assert process.rlimit(psutil.RLIMIT_AS) == (1 << 30, 1 << 30)
    grown = start + "<p>x" * 200
    assert parser.render(grown, False, True) == ("complex", grown)


def test_closing_ends_a_rendering_and_starts_no_other(parser, monkeypatch):
    monkeypatch.setattr(renderer, "MAX_SECONDS", 1000)
    parser.render("<b>", False, False)
    (process,) = parsing_processes()
    with ThreadPoolExecutor(1) as thread:
        rendering = thread.submit(parser.render, SLOW, False, False)
        eventually(lambda: process.status() == psutil.STATUS_RUNNING)
        parser.close()
        assert (rendering.result(), process.is_running()) == (("complex", ""), False)
    assert (parser.render("<b>", False, False), parsing_processes()) == (("complex", ""), [])


@pytest.mark.parametrize("level", ["framed", "strict"])
def test_html_nested_too_deeply_is_framed_or_held_back(parser, level):
    notices = []
    context = FilterContext(level, [], notices.append, parser)
    assert (bundles.filter_html("<div>" * 500, context)[:4], notices) == ("<div", [])
    page = bundles.filter_html("<div>" * 501, context)
    assert (page[:7], len(notices)) == (("<iframe", 0) if level == "framed" else ("", 1))


def test_only_the_very_frame_that_was_made_for_this_kernel_passes_again(parser):
    context, other = (FilterContext("framed", [], print, parser) for _ in range(2))
    page = bundles.filter_html("<script>1</script>", context)
    assert bundles.filter_html(page, context) == page
    assert bundles.filter_html(page, other) == bundles.frame(page, other)
    changed = page.replace('sandbox="allow-scripts"', "")
    assert bundles.filter_html(changed, context) == bundles.frame(changed, context)


def test_a_frame_that_would_outgrow_the_budget_is_not_built(parser):
    assert bundles.frame("x" * 1000, FilterContext("framed", [], print, parser, bytes_left=5000)).startswith("<iframe")
    with pytest.raises(OutputTooLarge):
        bundles.frame('"' * 1000, FilterContext("framed", [], print, parser, bytes_left=5000))


@pytest.mark.parametrize("at", [0, 65535, 65536, 199_999])
@pytest.mark.parametrize("stray", ['"', "<", " ", "é", "\ud800"], ids=ascii)
def test_an_image_passes_only_if_all_of_it_is_base64(at, stray):
    def shown(text):
        context = FilterContext("strict", [], lambda notice: None, Renderer())
        return filter_output({"data": {"image/png": text}}, context, bool)["data"]

    good = "Az09+/=\r\nq" * 20_000
    assert (shown(good), shown(good[:at] + stray + good[at + 1 :])) == ({"image/png": good}, {})
