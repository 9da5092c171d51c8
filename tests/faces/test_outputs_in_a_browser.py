"""Outputs in a real JupyterLab: no marker script runs in its page, and ordinary outputs still look right."""

import contextlib

import nbformat
import pytest
import trustme
from playwright.sync_api import Error, expect

from tests.support.browser import OFFLINE, chromium, open_page, run_cell, wait_for_kernel
from tests.support.waiting import eventually
from tests.support.web import Site

pytestmark = pytest.mark.slow

SET_UP = """
import ipywidgets as w
from IPython.display import *
def js(name): return f"top.ran = [...(top.ran || []), '{name}']"
def marker(name): return f'<img src="data:," onerror="{js(name)}">'
k = get_ipython().kernel
def publish(kind, content): k.session.send(k.iopub_socket, kind, content, parent=k.get_parent())
def reply_as(kind, **more):
    def send(stream, type, content=None, *rest, **options):
        if type == 'execute_reply':
            del k.session.send
            type, content = kind, {**content, **more}
        return type_of_session.send(k.session, stream, type, content, *rest, **options)
    type_of_session, k.session.send = type(k.session), send
def forced(widget, **state):
    display(widget)
    widget.comm.send({'method': 'update', 'state': state})
"""
# Each would run its marker in the page.
POSITIONS = {
    "html": "HTML(marker('html'))",
    "script": "display(HTML(f'<script>{js(\"script\")}</script>'))",
    "javascript": "Javascript(js('javascript'))",
    "markdown": "Markdown('*text* ' + marker('markdown'))",
    "update": "display(HTML('first'), display_id=True).update(HTML(marker('update')))",
    "isolated": "display(HTML(f'<script>{js(\"isolated\")}</script>'), metadata={'text/html': {'isolated': True}})",
    "pager": "get_ipython().payload_manager.write_payload({'source': 'page', 'data': {'text/html': marker('pager')}});",
    "disguised": "HTML(marker('disguised').replace(' onerror', '/onerror'))",
    "widget": "w.HTML(marker('widget'))",
    "widget update": "h = w.HTMLMath(); display(h); h.value = marker('widget update')",
    "widget output": "w.Output(outputs=[{'output_type': 'display_data', 'metadata': {},"
    " 'data': {'text/html': marker('widget output')}}])",
    "widget view": "class T(w.Text): _view_name = w.HTML._view_name\nT(marker('widget view'))",
    "widget link": "a, b = w.Text(marker('widget link')), w.HTML(); w.jsdlink((a, 'value'), (b, 'value')); b",
    "lines": "display({'text/html': [marker('lines')]}, raw=True)",
    "repeated key": "import json; first = json.dumps({'data': {'text/plain': 'x'}, 'metadata': {}})\n"
    "last = json.dumps({'data': {'text/html': marker('repeated key')}})\n"
    "publish('display_data', f'{first[:-1]}, {last[1:]}'.encode())",
    "other reply": "reply_as('history_reply',"
    " payload=[{'source': 'page', 'data': {'text/html': marker('other reply')}}])",
}
# The frontend shows these as text or as an image, so they pass almost as they are. This notices if that changes.
INERT = {
    "svg": 'SVG(f\'<svg xmlns="http://www.w3.org/2000/svg" onload="{js("svg")}"/>\')',
    "text": "m = marker('text'); print(m); publish('error', {'ename': m, 'evalue': m, 'traceback': [m]})",
    "labels": "m = marker('labels'); texts = dict(description=m, tooltip=m)\n"
    "lists = w.Dropdown, w.Select, w.RadioButtons, w.SelectionSlider, w.SelectMultiple, w.Combobox\n"
    "display(*(kind(options=[m], **texts) for kind in lists), w.Label(m), w.Valid(readout=m), w.TagsInput(value=[m]),"
    " w.ToggleButtons(options=[m], tooltips=[m], icons=[m]), w.Button(icon=m, **texts), w.Checkbox(**texts),"
    " w.Text(m, placeholder=m), w.FileUpload(**texts), *(box([w.Box()], titles=[m]) for box in (w.Tab, w.Accordion)))",
}
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def page():
    with chromium() as page:
        page.set_viewport_size({"width": 1200, "height": 6000})
        yield page


@pytest.fixture
def page_with_names():
    """A page in a browser for which every name under .test is this machine."""
    with chromium("--ignore-certificate-errors", loopback_names=["*.test"]) as page:
        page.set_viewport_size({"width": 1200, "height": 2000})
        yield page


def run_all(page, world, cells):
    """Run a notebook to its end, and return each cell's output area."""
    sources = [*cells.values(), "print('the', 'end')"]
    metadata = {"kernelspec": {"name": "sandboxed-python", "display_name": "Sandboxed Python"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=metadata)
    nbformat.write(notebook, world.workspace / "n.ipynb")
    open_page(page, world.server(*OFFLINE, "--expose-app-in-browser", app="jupyterlab"), "lab/tree/n.ipynb")
    wait_for_kernel(page)
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.locator(".jp-Notebook")).to_contain_text("the end")
    return {name: page.locator(".jp-Cell-outputArea").nth(index) for index, name in enumerate(cells)}


def inside(output):
    return output.frame_locator("iframe").frame_locator("iframe")


def bars_in(output):
    """None while its frame is being replaced, which `expect` takes for a closed browser."""
    with contextlib.suppress(Error):
        return inside(output).locator(".bars .point").count()
    return None


@pytest.mark.parametrize("level", ["trusted", "framed", "strict"])
def test_a_marker_runs_in_the_page_only_when_trusted(page, world, level):
    world.configure(outputs=level)
    outputs = run_all(page, world, {"set-up": SET_UP, **POSITIONS, **INERT, "last": "w.Button(description='drawn')"})
    expect(outputs["last"].get_by_role("button")).to_have_text("drawn")
    if level == "trusted":
        page.wait_for_function(f"new Set(window.ran).size >= {len(POSITIONS)}", timeout=20_000)
    else:
        page.wait_for_timeout(2000)
    assert set(page.evaluate("window.ran || []")) == (set(POSITIONS) if level == "trusted" else set())


@pytest.mark.parametrize("level", ["trusted", "framed", "strict"])
def test_an_output_loads_from_no_host_and_leaves_the_page_alone_unless_trusted(page, world, level):
    world.configure(outputs=level)
    with Site() as site:
        url = f"http://127.0.0.1:{site.port}"
        beacons = {
            "/img": f"HTML('<img src=\"{url}/img\">')",
            "/css": f"HTML('<p style=\"background: image-set(\\'{url}/css\\' 1x)\">x</p>')",
            "/markdown": f"Markdown('![]({url}/markdown)')",
            "/fetch": f"Javascript('fetch(\"{url}/fetch\")')",
            "/navigation": f"HTML('<iframe srcdoc=\"<script>location=`{url}/navigation`</script>\"></iframe>')",
            "/widget": f"w.Image(value=b'{url}/widget', format='url')",
            "/style": f"w.Text(style={{'background': 'url({url}/style)'}})",
            "/description": f"forced(w.Text(), description='<img src={url}/description>', description_allow_html=[])",
        }
        framed = f"HTML('<script>if (top !== self) location = `{url}/self`</script>')"
        restyle = "HTML('<style>body, #main, ~ * {--restyled: yes}</style>')"
        cover = "HTML('<div title=cover style=\"position: fixed; inset: 0; z-index: 9999\">.</div>')"
        run_all(
            page,
            world,
            {"set-up": SET_UP, **beacons, "a": framed, "b": restyle.replace(", ~ *", ""), "c": restyle, "d": cover},
        )
        page.wait_for_timeout(3000)
        assert set(site.seen) == (set(beacons) if level == "trusted" else set())
    restyled = page.evaluate("getComputedStyle(document.querySelector('#main')).getPropertyValue('--restyled')")
    assert restyled == ("yes" if level == "trusted" else "")
    if level != "trusted":
        assert page.evaluate("document.elementFromPoint(700, 150).title") != "cover"


def test_a_frame_loads_from_an_allowed_name_and_from_no_other(page_with_names, world):
    names = ("allowed", "denied", "unlisted")
    with Site(trustme.CA().issue_cert(*(f"{name}.test" for name in names))) as site:
        world.configure(allow_net=[f"{name}.test:{site.port}" for name in names[:2]], deny_net=["denied.test"])
        cells = {"set-up": SET_UP}
        for name in names:
            url = f"https://{name}.test:{site.port}/{name}"
            site.pages[f"/{name}.js"] = b"var loaded = true"
            source = (
                f'<img src="{url}.png"><script src="{url}.js"></script><p id="end"></p><script>'
                f'onload = () => fetch("{url}.json", {{mode: "no-cors"}}).catch(() => 0)'
                '.then(() => end.textContent = window.loaded ? "loaded" : "refused")</script>'
            )
            cells[name] = f"HTML({source!r})"
        outputs = run_all(page_with_names, world, cells)
        for name in names:
            expect(inside(outputs[name]).locator("#end")).to_have_text("loaded" if name == "allowed" else "refused")
        assert set(site.seen) == {"/allowed.png", "/allowed.js", "/allowed.json"}
    assert [name for name in names if "was held back" in outputs[name].inner_text()] == ["denied", "unlisted"]


def test_ordinary_outputs_look_right_by_default(page, world, tmp_path):
    outputs = run_all(
        page,
        world,
        {
            "dot": f"DOT = {DOT!r}",
            "set-up": SET_UP + "import numpy as np, pandas as pd; df = pd.DataFrame({'x': [1, 2, 3], 'y': [3, 1, 2]})",
            "png": "df.plot(figsize=(4, 2));",
            "svg": "%config InlineBackend.figure_formats = ['svg']\ndf.plot(figsize=(4, 2));",
            "table": "df",
            "styler": "df.style.highlight_max(color='red')",
            "markdown": r"Markdown('## Title\n**bold** $a_1 * b_2 * c$\n\n|h|\n|-|\n|v|')",
            "latex": r"Math(r'\int_0^1 x^2 dx')",
            "audio": "Audio(np.sin(np.arange(8000)), rate=8000)",
            "plotly": "import plotly.express as px; px.bar(df, x='x', y='y', height=300)",
            "altair": "import altair as alt; alt.Chart(df).mark_bar().encode(x='x:O', y='y').properties(height=200)",
            "rich": "import rich; rich.print('[bold red]alert[/]')",
            "tqdm": "from tqdm.notebook import tqdm\nfor _ in tqdm(range(50)): pass",
            "interact": "@w.interact(word='one')\ndef f(word): display(HTML(f'<b>{word.upper()}</b>'))",
            "plotly in a callback": "@w.interact(bars='1')\ndef g(bars): px.bar(y=[1] * int(bars), height=200).show()",
            "numbers": "w.FloatsInput(value=[1.25], format='.2f')",
            "containers": "png = Image(data=__import__('base64').b64decode(DOT)).data\n"
            "tab = w.Tab([w.VBox([w.Image(value=png), w.Dropdown(options='ab'), w.ColorPicker(), w.Play(),"
            " up := w.FileUpload(), size := w.Label()])], titles=['first']); tab",
            "upload": "up.observe(lambda _: setattr(size, 'value', f'{len(up.value[0].content)} bytes'), 'value')",
            "pager": "df?",
            "jslink": "s, t = w.IntSlider(7), w.IntText(); w.jslink((s, 'value'), (t, 'value')); w.HBox([s, t])",
        },
    )
    for name in ("png", "svg"):
        assert outputs[name].locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 200
    expect(outputs["table"].locator("thead th").last).to_have_css("text-align", "right")
    expect(outputs["styler"].locator("td", has_text="3").first).to_have_css("background-color", "rgb(255, 0, 0)")
    for selector in ("h2", "strong", "table", "mjx-container"):
        expect(outputs["markdown"].locator(selector)).to_have_count(1)
    expect(outputs["latex"].locator("mjx-container")).to_be_visible()
    expect(outputs["audio"].locator("audio")).to_have_js_property("duration", 1)
    expect(inside(outputs["plotly"]).locator(".bars .point")).to_have_count(3)
    expect(outputs["plotly"].locator("iframe")).to_have_css("height", "300px")
    expect(inside(outputs["altair"]).locator(".mark-rect path")).to_have_count(3)
    expect(outputs["rich"].get_by_text("alert")).to_have_css("font-weight", "700")
    expect(outputs["tqdm"]).to_contain_text("50/50")
    outputs["interact"].get_by_role("textbox").fill("two")
    expect(outputs["interact"].locator("b")).to_have_text("TWO")
    expect(outputs["jslink"].locator("input[type=number]")).to_have_value("7")
    eventually(lambda: bars_in(outputs["plotly in a callback"]) == 1, 60)
    outputs["plotly in a callback"].get_by_role("textbox").fill("2")
    eventually(lambda: bars_in(outputs["plotly in a callback"]) == 2, 60)
    expect(outputs["numbers"]).to_contain_text("1.25")
    expect(outputs["containers"].locator("img")).to_have_js_property("naturalWidth", 1)
    with page.expect_file_chooser() as chooser:
        outputs["containers"].get_by_text("Upload").click()
    chooser.value.set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"12345"})
    expect(outputs["containers"]).to_contain_text("5 bytes")
    expect(outputs["pager"]).to_contain_text("DataFrame")
    expect(page.locator(".jp-Notebook")).not_to_contain_text("[sandbox]")
    page.screenshot(path=tmp_path / "outputs.png")

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lost = page.locator(".jp-Notebook").get_by_text("model not found")
    page.reload()
    # On a busy machine ipywidgets may give up on a model just before it has it, with any kernel. So they are
    # shown anew once it has them all, which sends nothing but their ids.
    expect(outputs["interact"].locator("input").or_(lost).first).to_be_attached()
    again = run_cell(page, "display(f.widget, tab, t)")
    expect(again.get_by_role("textbox").first).to_have_value("two")
    expect(again.locator("b")).to_have_text("TWO")
    expect(again.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(again.locator("input[type=number]")).to_have_value("7")


def test_run_all_goes_on_through_a_restore_and_new_widgets_answer(page, world):
    button = "b = w.Button(description='Ask'); b.on_click(lambda b: setattr(b, 'description', f'x is {x}')); display(b)"
    cells = ["import ipywidgets as w; x = 1", "%sandbox snapshot save s --variables", f"x = 2; {button}"]
    outputs = run_all(page, world, dict(enumerate([*cells, "%sandbox snapshot restore s", button])))
    outputs[4].get_by_role("button").click()
    expect(outputs[4].get_by_role("button")).to_have_text("x is 1")
    expect(page.locator(".jp-Dialog")).to_have_count(0)
