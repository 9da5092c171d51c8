"""schemathesis, against a real server with real sandboxes."""

import subprocess

import pytest

from tests.support import fuzzing
from tests.support.rest import refusal, serving

CEILING = "[ceiling]\nallow_net = []\nsandboxes = 6"
CONFIG = f"""
hooks = "{fuzzing.__file__}"
seed = 1
request-timeout = 120
[generation]
max-examples = 3
database = "none"
[phases.coverage]
unexpected-methods = ["PATCH", "TRACE"]
# Wrong requests are the coverage phase's, which makes them far more cheaply.
[phases.fuzzing.generation]
mode = "positive"
# It insists on 401 for a missing login, and all of Jupyter's API answers 403. `ignored_auth` checks the refusal.
[checks.missing_required_header]
enabled = false
# These two follow one sandbox from call to call, and our hook leads the calls to others.
[checks.ensure_resource_availability]
enabled = false
[checks.use_after_free]
enabled = false
# No schema can say which texts are rules, times or names, so a 400 may be right. One of our own checks
# makes sure that it is never for a reason that the schema does state.
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "400", "403", "404", "409"]
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_nothing_with_right_requests_or_wrong_ones():
    with serving(settings=CEILING) as api:
        for name in ("spare", "doomed"):
            api.ok("POST", "sandboxes", {"name": name, "lifetime": "1h"})
        # Whatever is generated, no sandbox here can be given a network.
        assert refusal(api("POST", "sandboxes/box/net/allow", {"rules": ["a.test"]})) == (409, "above_ceiling")
        api.run("echo text > file; git init -q --bare origin")
        api.ok("POST", "sandboxes/box/bg", {"command": "echo job", "name": "job"})
        folder = api.world.root / "fuzzer"
        folder.mkdir()
        (folder / "schemathesis.toml").write_text(CONFIG)
        command = ["schemathesis", "run", f"{api.url}openapi.json", "--suppress-health-check=all"]
        command += ["--header", f"Authorization: Bearer {api.server.token}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=800)
        print(done.stdout, done.stderr)
        assert "box" in api.names(), api.ok("GET", "usage")
        assert done.returncode == 0
        assert len(api.ok("GET", "sandboxes/box/history")["runs"]) > 20, "the generated commands did not run"
