"""Apply, discard and a restore with files act only on what a diff or a dry run showed."""

import pytest

from sandbox_kernel import Sandbox
from tests.support.sandboxes import files_in, refusal, sh

pytestmark = [pytest.mark.slow, pytest.mark.engines("bubblewrap")]


def test_discard_drops_only_what_the_diff_showed(world):
    world.configure(workspace="review")
    with Sandbox.create("box", workspace=world.workspace) as box:
        sh(box, "echo -n junk > out")
        token = box.diff().token
        sh(box, "echo -n result > out")
        assert refusal(box.discard, as_shown=token).reason == "changed"
        assert world.json("discard", "box", "--as-shown", token, status=1)["error"]["reason"] == "changed"
        assert sh(box, "cat out") == "result"
        world.cli("discard", "box", "--as-shown", box.diff().token)
        assert sh(box, "ls") == ""


@pytest.mark.parametrize("mode", ["rw", "review"])
def test_a_dry_run_lists_what_a_restore_then_does_to_the_files(world, mode):
    world.configure(workspace=mode)
    with Sandbox.create("box", workspace=world.workspace) as box:
        sh(box, "echo -n 1 | tee same edited removed > swap")
        box.snapshot_save("s", workspace=True)
        sh(box, "rm removed swap; mkdir swap new; echo -n 2 | tee edited swap/inner new/file > /tmp/mark")
        preview = box.snapshot_restore("s", workspace=True, dry_run=True).preview
        assert preview.deleted == ["new/file", "swap/inner"]
        assert (preview.overwritten, preview.added) == (["edited"], ["removed", "swap"])
        assert (preview.folder == str(world.workspace)) == (mode == "rw")
        shown = world.cli("snapshot", "restore", "box", "s", "--workspace", "--dry-run").stdout
        assert "deleted      new/file" in shown and f"--as-shown {preview.token}" in shown
        assert refusal(box.snapshot_restore, "s", dry_run=True).reason == "bad_request"

        sh(box, "echo -n 3 > later")
        assert refusal(box.snapshot_restore, "s", workspace=True, as_shown=preview.token).reason == "changed"
        assert sh(box, "cat edited later /tmp/mark; rm later") == "232"

        done = box.snapshot_restore("s", workspace=True, as_shown=preview.token)
        assert sh(box, "ls; cat edited").split() == ["edited", "removed", "same", "swap", "1"]
        kept = {path for path, text in files_in(world.state / done.saved).items() if text}
        assert kept == {*preview.deleted, *preview.overwritten}
