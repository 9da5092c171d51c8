"""A full disk or kill -9 of the real gateway, at one write after another."""

import itertools

import pytest

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.store.snapshots.store import SnapshotStore
from tests.support.faults import Faults
from tests.support.sandboxes import files_in, sh
from tests.support.waiting import eventually
from tests.support.world import has_ended

pytestmark = [pytest.mark.slow, pytest.mark.parametrize(("how", "stride"), [("full", 1), ("kill", 7)])]

BEFORE = {"edited": "old", "removed": "old", "d": None, "d/inner": "old"}
AFTER = {"edited": "new", "d": "new", "made": None, "made/added": "new"}
CHANGE = "rm -r removed d; mkdir made; echo -n new | tee edited d > made/added"


@pytest.fixture
def trials(world, how, stride):
    """Runs `work` with a fault at each write in turn, and yields after each failure. The last time it succeeds."""
    world.set_pool("pool = 0")  # or the fault could strike a warm box's write, and miss the work
    faults = Faults(world)

    def run(work, prepare=lambda: None):
        for write in itertools.count(1, stride):
            given = prepare()
            Sandbox.volume_list()
            (gateway,) = world.gateways()
            faults.at(write, how)
            try:
                work(given)
            except SandboxError as error:
                assert faults.has_struck(), error
                if how == "kill":
                    eventually(lambda: has_ended(gateway) and not world.leftovers(), 60)  # noqa: B023
                    eventually(lambda: not list(world.state.glob("journals/*")), 60)
                else:
                    assert "No space left" in error.message, error
                yield given
            else:
                faults.has_struck()
                assert write > 8
                return

    return run


def put_before(world):
    for name, text in BEFORE.items():
        (world.workspace / name).mkdir() if text is None else (world.workspace / name).write_text(text)


def box_for(world):
    """The same one for as long as it lasts."""
    boxes = Sandbox.list()
    return Sandbox.connect("box") if boxes else Sandbox.create("box", workspace=world.workspace)


def assert_store_is_whole(world, names):
    assert [found.name for found in Sandbox.snapshot_list()] == names
    Sandbox.prune()
    snapshot_store = SnapshotStore(world.state)
    manifests = [
        snapshot_store.blobs.manifest(digest)
        for record in snapshot_store.catalog.snapshots()
        for digest in record.manifests
    ]
    wanted = {entry.content for manifest in manifests for entry in manifest.values() if entry.kind == "file"}
    assert (
        {path.name for path in snapshot_store.blobs.objects.glob("*/*")},
        list(snapshot_store.blobs.drafts.iterdir()),
    ) == (wanted, [])


def test_save(world, trials, how):
    box_for(world).snapshot_save("earlier")

    def prepare():
        sh(box := box_for(world), "for n in 1 2 3 4; do echo $n > ~/$n; done")
        return box

    for _ in trials(lambda box: box.snapshot_save("new"), prepare):
        if how == "kill" and len(Sandbox.snapshot_list()) == 2:  # it was killed once all was done
            break
        assert_store_is_whole(world, ["earlier"])
    with Sandbox.create(snapshot="new") as box:
        assert sh(box, "cat ~/[1-4]") == "1\n2\n3\n4\n"


def test_import(world, trials, how):
    sh(box := box_for(world), "for n in 1 2 3 4; do echo $n > ~/$n; done")
    box.snapshot_save("new")
    Sandbox.snapshot_export("new", world.root / "file")
    Sandbox.snapshot_delete("new")
    for _ in trials(lambda _: Sandbox.snapshot_import(world.root / "file")):
        if how == "kill" and Sandbox.snapshot_list():
            break
        assert_store_is_whole(world, [])
    with Sandbox.create(snapshot="new") as box:
        assert sh(box, "cat ~/[1-4]") == "1\n2\n3\n4\n"


def test_restore(world, trials, how):
    """Into kept packages, which outlast the gateway."""
    world.configure(keep=True)
    put_before(world)
    sh(box := box_for(world), "echo saved > ~/mark")
    box.snapshot_save("s", workspace=True)
    sh(box, f"echo later > ~/mark; {CHANGE}")
    for _ in trials(lambda box: box.snapshot_restore("s", workspace=True), lambda: box_for(world)):
        found = files_in(world.workspace), sh(box_for(world), "cat ~/mark")
        if how == "kill" and found == (BEFORE, "saved\n"):
            break
        assert found == (AFTER, "later\n")
    assert (files_in(world.workspace), sh(box_for(world), "cat ~/mark")) == (BEFORE, "saved\n")


def test_apply(world, trials, how):
    world.configure(workspace="review")
    put_before(world)
    sh(box_for(world), CHANGE)
    for _ in trials(lambda box: box.apply(), lambda: box_for(world)):
        if (found := files_in(world.workspace)) == AFTER and how == "kill":
            break
        assert found == BEFORE
    assert (files_in(world.workspace), box_for(world).diff().changes) == (AFTER, [])
