"""Nothing that a guest writes makes the server start an unsandboxed kernel."""

import base64
import json

import nbformat
import pytest

from tests.support.jupyter import Socket

REWRITE = """
import json; nb = json.load(open('n.ipynb')); nb['metadata'] = {metadata}
nb['cells'][0]['outputs'] = [{{'output_type': 'display_data', 'metadata': {{}}, 'data': {{'text/html': '<b>x</b>'}}}}]
json.dump(nb, open('{name}', 'w'))
"""
PLAIN = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}


def write_notebook(path):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=PLAIN), path)


def opens_on(server, path):
    return server.request("GET", f"api/contents/{path}").json()["content"]["metadata"]["kernelspec"]["name"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metadata"), [("n.ipynb", PLAIN), ("n.ipynb", {}), ("planted.ipynb", PLAIN)])
def test_a_notebook_that_a_guest_wrote_opens_sandboxed_and_untrusted(world, name, metadata):
    for path in ("n.ipynb", "users.ipynb"):
        write_notebook(world.workspace / path)
    first = world.server()
    assert first.start_kernel("n.ipynb").run(REWRITE.format(name=name, metadata=metadata)) == ""
    first.stop()

    server = world.server()
    assert opens_on(server, name) == "sandboxed-python"
    assert not server.request("GET", f"api/contents/{name}").json()["content"]["cells"][0]["metadata"]["trusted"]
    as_lab_asks = {"path": "0000-made-up", "name": name, "type": "notebook"}
    for refusal in (server.open_session(name, "python3"), server.request("POST", "api/sessions", as_lab_asks)):
        assert "may have written" in refusal.json()["message"]
    assert server.request("GET", "api/kernels").json() == []

    assert opens_on(server, "users.ipynb") == "python3"
    assert server.open_session("users.ipynb", "python3").status_code == 201


@pytest.mark.slow
def test_the_user_can_leave_the_sandbox_and_that_is_remembered(world):
    write_notebook(world.workspace / "n.ipynb")
    server = world.server()
    session = f"api/sessions/{server.open_session('n.ipynb').json()['id']}"
    assert server.request("PATCH", session, {"kernel": {"name": "python3"}}).json()["kernel"]["name"] == "python3"
    server.request("DELETE", session)
    server.start_kernel()
    write_notebook(world.workspace / "n.ipynb")
    assert opens_on(server, "n.ipynb") == "python3"
    assert server.open_session("n.ipynb", "python3").status_code == 201
    new = server.request("POST", "api/contents", {"type": "notebook"}).json()["path"]
    assert server.open_session(new, "python3").status_code == 201


@pytest.mark.slow
@pytest.mark.parametrize("ceiling", ["sandbox_only = false", "sandbox_only = true"])
def test_sandbox_only(world, ceiling):
    is_open = "false" in ceiling
    world.configure(f"[ceiling]\n{ceiling}")
    spec = world.state.parent / "kernels/local/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    metadata = {"kernel_provisioner": {"provisioner_name": "local-provisioner"}}
    spec.write_text(json.dumps({"argv": argv, "display_name": "Local", "metadata": metadata}))
    server = world.server("--ServerApp.terminals_enabled=True", app="jupyterlab")
    session = server.open_session("own.ipynb").json()
    attempts = [
        server.open_session("a.ipynb", "python3"),
        server.request("POST", "api/kernels", {"name": "local"}),
        server.request("POST", "api/kernels", {"name": "PYTHON3"}),
        server.request("POST", "api/terminals", {}),
        server.request("PATCH", f"api/sessions/{session['id']}", {"kernel": {"name": "python3"}}),
    ]
    assert [attempt.ok for attempt in attempts] == [is_open] * 5
    assert is_open or "sandbox_only" in attempts[0].json()["message"]
    assert ("python3" in server.request("GET", "api/kernelspecs").json()["kernelspecs"]) == is_open
    default = Socket(server, server.request("POST", "api/kernels", {}).json()["id"])
    assert (default.run("import socket; print(socket.gethostname())") != "sandbox") == is_open


@pytest.mark.slow
@pytest.mark.parametrize(("text", "is_open"), [("sandbox_only = true\n[", False), ("memory = [", True)])
def test_a_broken_settings_file_counts_if_it_asked_for_sandbox_only(world, text, is_open):
    world.configure(f"[ceiling]\n{text}")
    assert world.server().request("POST", "api/kernels", {"name": "python3"}).ok == is_open


@pytest.mark.slow
def test_a_guests_notebook_stays_suspect_and_the_users_stays_theirs(world):
    for name in ("users", "template", "deleted", "removed"):
        write_notebook(world.workspace / f"{name}.ipynb")
    server = world.server()

    def contents(method, path, body=None):
        response = server.request(method, f"api/contents/{path}", body)
        assert response.ok, response.text
        return response.json() if response.text else None

    for name in ("deleted", "removed"):
        server.request("DELETE", f"api/sessions/{server.open_session(f'{name}.ipynb', 'python3').json()['id']}")
    contents("DELETE", "deleted.ipynb")
    planted = ["renamed", "chmodded", "copied", "deleted", "removed"]
    copies = "; ".join(f"cp template.ipynb {name}.ipynb; touch -d 2001-01-01 {name}.ipynb" for name in planted)
    world.guest(f"rm removed.ipynb; {copies}")
    (world.workspace / "chmodded.ipynb").chmod(0o600)
    contents("PATCH", "renamed.ipynb", {"path": "other.ipynb"})
    duplicate = contents("POST", "", {"copy_from": "copied.ipynb"})["path"]
    suspects = ["other.ipynb", "chmodded.ipynb", duplicate, "deleted.ipynb", "removed.ipynb"]
    assert [opens_on(server, path) for path in suspects] == ["sandboxed-python"] * 5

    server.start_kernel()
    text = (world.workspace / "users.ipynb").read_bytes()
    contents("PATCH", "users.ipynb", {"path": "mine.ipynb"})
    contents("PUT", "saved.ipynb", {"type": "notebook", "content": json.loads(text)})
    contents("PUT", "uploaded.ipynb", {"type": "file", "format": "base64", "content": base64.b64encode(text).decode()})
    own = ["mine.ipynb", "saved.ipynb", "uploaded.ipynb", contents("POST", "", {"copy_from": "mine.ipynb"})["path"]]
    assert [opens_on(server, path) for path in own] == ["python3"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("configured", [False, True])
def test_an_export_runs_no_template_from_the_workspace(world, configured):
    write_notebook(world.workspace / "n.ipynb")
    world.guest(
        'mkdir lab; echo \'{"mimetypes": {"text/html": true}}\' > lab/conf.json; echo GUESTS > lab/index.html.j2'
    )
    server = world.server(*[f"--TemplateExporter.extra_template_basedirs={world.workspace}"] * configured)
    page = server.request("GET", "nbconvert/html/n.ipynb")
    assert (page.status_code, "GUESTS" in page.text) == (200, configured)
