"""Each face, asked as its users would ask it, offers the same operations and gives the same errors."""

import json
import re

import pytest

from sandbox_kernel import AsyncSandbox, Sandbox, SandboxError
from sandbox_kernel.api.operations import OPERATIONS
from tests.support.agents import Agent

pytestmark = pytest.mark.engines("bubblewrap")

GUESTS = """
status reset  exec run-code terminate history bg ps logs kill  ls read write mkdir mv rm diff
install env-set env-unset env-list git-clone git-checkout git-pull git-commit git-push
net-status net-log net-request net-revoke net-lock secrets-list  stats health events
snapshot-save snapshot-restore snapshot-list snapshot-delete undo  spawn children destroy  ports preview unpreview
"""
AGENTS = GUESTS + "create list extend  upload download sync-start sync-stop sync-list  usage info clone "
USERS = AGENTS + "share unshare apply discard mount secrets-unset net-allow net-deny net-grant net-grants net-reject "
USERS += "secrets-bind secrets-reveal secrets-forget net-link net-unlink expose unexpose "
USERS += "net-suggest snapshot-export snapshot-import volume-create volume-list volume-delete prune "
USERS += "image-build image-list image-delete promote "
EXPECTED = {
    "sandboxed magic": GUESTS,
    "mcp": AGENTS,
    "magic": USERS,
    "cli": USERS + "doctor secrets-set shell",
    "rest": USERS + "doctor secrets-set read-bytes write-bytes",
    "sdk": USERS + "doctor secrets-set read-bytes write-bytes",
}


@pytest.fixture(scope="module")
def faces(shared_world):
    with Agent.launch(shared_world, "--toolset", "all") as agent:
        kernel = shared_world.kernel("python3")
        kernel.ok("%load_ext jupyter_ext")
        Sandbox.create("box").share()
        yield shared_world, agent, kernel, shared_world.server()


@pytest.mark.slow
def test_every_operation_is_on_each_face_that_it_should_be(faces):
    world, agent, kernel, server = faces

    def in_help(kernel):
        usages = re.findall(r"^%sandbox ([a-z -]+?)(?: [A-Z\[]|  )", kernel.ok("%sandbox help").stdout, re.MULTILINE)
        return {usage.replace(" ", "-") for usage in usages}

    def commands(*group):
        first_section = "Commands:" if group else "Everyday commands:"
        listed = world.cli(*group, "--help").stdout.partition(first_section)[2]
        return {"-".join((*group, name)) for name in re.findall(r"^  (\S+)", listed, re.MULTILINE)}

    paths = server.request("GET", "api/sandbox/openapi.json").json()["paths"]
    groups = "env", "git", "image", "net", "secrets", "snapshot", "sync", "volume"
    found = {
        "sandboxed magic": in_help(world.kernel()),
        "mcp": {tool.name.removeprefix("sandbox_").replace("_", "-") for tool in agent.ask("list_tools").tools},
        "magic": in_help(kernel),
        "cli": commands().union(*map(commands, groups)),
        "rest": {route["operationId"].replace("_", "-") for path in paths.values() for route in path.values()},
        "sdk": {name.replace("_", "-") for name in set(dir(Sandbox)) & set(dir(AsyncSandbox))},
    }
    assert {face: names & OPERATIONS.keys() for face, names in found.items()} == {
        face: set(names.split()) for face, names in EXPECTED.items()
    }


@pytest.mark.parametrize(
    ("sandbox", "operation", "fields", "words", "reason"),
    [
        ("bx", "stats", {}, [], "not_found"),
        ("box", "read", {"path": "no/such"}, ["no/such"], "no_such_file"),
        ("box", "read", {"path": "/bin/sh"}, ["/bin/sh"], "not_text"),
        ("box", "mkdir", {"path": "new/" + "x" * 5000}, ["new/" + "x" * 5000], "bad_request"),
        ("box", "exec", {"command": "true", "timeout": "soon"}, ["--timeout", "soon", "true"], "bad_request"),
        ("box", "history", {"limit": 101}, ["--limit", "101"], "bad_request"),
        ("box", "kill", {"job": "none"}, ["none"], "no_job"),
    ],
    ids=["id", "path", "encoding", "size", "argument", "range", "job"],
)
def test_a_mistake_gets_the_same_error_on_every_face(faces, sandbox, operation, fields, words, reason):
    world, agent, kernel, server = faces
    error = json.loads(world.cli(operation, sandbox, "--json", *words, status=None).stdout)["error"]
    assert (error["reason"], bool(error["hint"])) == (reason, True)

    assert agent.refused(operation, sandbox=sandbox, **fields) == error
    path = f"api/sandbox/sandboxes/{sandbox}/{operation}"
    reads = OPERATIONS[operation].reads
    reply = server.request("GET", path, params=fields) if reads else server.request("POST", path, fields)
    assert (reply.status_code // 100, reply.json()) == (4, error)
    said = kernel.run(f"%sandbox {operation} --sandbox {sandbox} {' '.join(words)}").stream("stderr")
    assert said == f"UsageError: {SandboxError(**error)}\n"
    with pytest.raises(SandboxError) as caught:
        getattr(Sandbox.connect(sandbox), operation)(**fields)
    assert caught.value.to_json() == error
    assert Sandbox.connect("box").exec("ls").stdout == ""
