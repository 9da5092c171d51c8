"""What a user sees in JupyterLab and Notebook."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.browser import OFFLINE, chromium, open_page, run_cell

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    with chromium() as page:
        yield page


def pick_the_kernel(page, world):
    open_page(page, world.server(*OFFLINE, app="jupyterlab"), "lab")
    page.locator(".jp-LauncherCard[data-category=Notebook]", has_text="Sandboxed Python").click()


@pytest.mark.exhaustive
def test_picking_the_kernel_in_lab_and_seeing_a_plot(page, world):
    pick_the_kernel(page, world)
    plot = run_cell(page, "import matplotlib.pyplot as plt; plt.plot([1, 3, 2]);").locator("img")
    expect(plot).to_be_visible()
    assert plot.evaluate("image => image.naturalWidth") > 300
    expect(run_cell(page, "%sandbox exec hostname")).to_have_text("sandbox")
    assert len(world.sandboxes()) == 1


def test_a_failed_start_is_explained_in_labs_own_dialog(page, world):
    world.configure(memmory="4GiB")
    pick_the_kernel(page, world)
    expect(page.locator(".jp-Dialog")).to_contain_text("Did you mean 'memory'?")
    assert world.leftovers() == []


def test_notebook_7_with_a_widget(page, world):
    kernelspec = {"name": "sandboxed-python", "display_name": "Sandboxed Python"}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernelspec})
    nbformat.write(notebook, world.workspace / "n.ipynb")
    open_page(page, world.server(app="notebook"), "notebooks/n.ipynb")
    code = "import ipywidgets as w, socket; b = w.Button(description='Where?'); "
    output = run_cell(page, code + "b.on_click(lambda b: setattr(b, 'description', socket.gethostname())); b")
    output.get_by_role("button", name="Where?").click()
    expect(output.get_by_role("button")).to_have_text("sandbox")
