"""Who may call what, and which folders a guest may have."""

import pytest

from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.policy.access import Principal, Role, Target, authorize
from sandbox_kernel.policy.folders import HostFolders, between

HOST = HostFolders(
    homes=["/users/ann"],
    private={"/srv/run/jupyter": "Jupyter's keys"},
    programs=["/w/.venv", "/w/.venv/bin"],
    sources=["/w/src"],
    links={"/linked/python": "a program"},
)
GUEST_ROWS = """
status reset
exec run-code terminate history bg ps logs kill
ls read write mkdir mv rm diff read-bytes write-bytes
install env-set env-unset env-list git-clone git-checkout git-pull git-commit git-push
net-status net-log net-request net-revoke net-lock secrets-list
stats health events
snapshot-save snapshot-restore snapshot-list snapshot-delete undo
spawn children
ports preview unpreview
"""
AGENT_ROWS = "ping variables create list extend destroy upload download sync-start sync-stop sync-list usage info"
AGENT_ROWS += " all-events clone"
FOR_GUESTS, FOR_AGENTS = set(GUEST_ROWS.split()), set(AGENT_ROWS.split())


@pytest.mark.parametrize("name", OPERATIONS)
def test_who_may_call_each_operation(name):
    own, sibling = Target("ann", "one", frozenset({"bot"})), Target("ann", "two", frozenset({"other"}))
    targets = [None, own, sibling, Target("bob", "one")]

    def verdicts(principal):
        refusals = [authorize(principal, OPERATIONS[name], target) for target in targets]
        return [refusal.reason if refusal else "ok" for refusal in refusals]

    from_inside = "ok" if name in FOR_GUESTS else "forbidden"
    for_agents = "ok" if name in FOR_GUESTS | FOR_AGENTS else "forbidden"
    assert verdicts(Principal(Role.AGENT, "ann", agent="bot")) == [for_agents, for_agents, "forbidden", "forbidden"]
    assert verdicts(Principal(Role.USER, "ann")) == ["ok", "ok", "ok", "forbidden"]
    assert verdicts(Principal(Role.GUEST, "ann", "one")) == [
        "forbidden",
        from_inside,
        "forbidden",
        "forbidden",
    ]
    assert verdicts(Principal(Role.GUEST, "ann")) == ["forbidden"] * 4


@pytest.mark.parametrize(
    ("folder", "why", "readable", "twin"),
    [
        ("/", "is the root of the machine", False, "/data"),
        ("/users/ann", "is your home folder", False, "/users/ann/project"),
        ("/users", "holds your home folder", False, "/users/an"),
        ("/srv", "holds Jupyter's keys", False, "/srv/run2"),
        ("/srv/run/jupyter", "holds Jupyter's keys", False, "/srv/run/jupyter2"),
        ("/etc/app", "belongs to the system", True, "/etcetera"),
        ("/usr", "belongs to the system", True, "/usr/src/app"),
        ("/linked", "holds a symlink to a program", True, "/linked/data"),
        ("/w/.venv/lib", "holds programs that run outside the sandbox", True, "/w"),
        ("/w/src", "is a folder that Python outside the sandbox imports from", True, "/w/src2"),
    ],
)
def test_an_unsafe_folder_and_its_safe_neighbour(folder, why, readable, twin):
    assert (HOST.unsafe_to_write(folder), HOST.unsafe_to_read(folder)) == (why, None if readable else why)
    assert (HOST.unsafe_to_write(twin), HOST.unsafe_to_read(twin)) == (None, None)


def test_a_workspace_cannot_lie_inside_a_private_folder():
    assert HOST.unsafe_to_write("/srv/run/jupyter/kernels") == "lies among Jupyter's keys"


def test_code_inside_a_workspace_and_the_folders_that_lead_to_it():
    assert (HOST.code_inside("/w"), HOST.code_inside("/w2")) == (["/w/.venv", "/w/src"], [])
    assert (between("/w", "/w/a/b/c"), between("/w", "/w2/a/b")) == (["/w/a", "/w/a/b"], [])
