"""The MCP face's pure parts: schemas, bounds and options."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.api.lifecycle import NOT_FOR_AGENTS
from sandbox_kernel.api.messages import PRIVATE_FIELDS
from sandbox_kernel.api.operations import offered
from sandbox_kernel.cli.mcp import given_key, make_grant, secret_hosts
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.mcp import results, tools, toolsets
from sandbox_kernel.mcp.tools import declare
from tests.support.world import World


def test_the_default_tools_are_described_and_the_toolsets_hold_the_rest():
    default = toolsets.tools_for(has_roots=True)
    assert [op.name for op in default.values()] == [*toolsets.DEFAULT, *toolsets.WITH_A_ROOT]
    assert {op.name for op in default.values()} <= tools.TOOLS.keys() <= {op.name for op in offered("mcp")}
    areas = set(toolsets.toolset_names()) - {"all"}
    assert toolsets.tools_for(areas) == toolsets.tools_for(["all"])
    assert toolsets.tools_for(["files"]).keys() - default.keys() >= {"sandbox_rm", "sandbox_sync_start"}
    with pytest.raises(SandboxError, match="Did you mean 'files'"):
        toolsets.tools_for(["file"])


def test_schemas_are_plain_and_offer_only_what_an_agent_may_set():
    for operation in offered("mcp"):
        tool = declare(operation)
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        hidden = {*PRIVATE_FIELDS, "folder", *(NOT_FOR_AGENTS if operation.name == "create" else ())}
        assert not hidden & tool.input_schema["properties"].keys()
        assert not any(word in json.dumps(tool.input_schema) for word in ("$ref", '"pattern"', '"null"'))
    read, remove = (declare(toolsets.tools_for(["all"])[name]) for name in ("sandbox_read", "sandbox_rm"))
    assert (read.annotations.read_only_hint, remove.annotations.destructive_hint) == (True, True)
    assert read.input_schema["required"] == ["path"]


def test_a_long_list_keeps_whole_records_from_both_ends():
    records = [{"path": f"file{number}", "size": number} for number in range(5000)]
    fitted = results.fit({"entries": records, "truncated": False})
    kept = fitted["entries"]
    assert (kept[0], kept[-1], fitted["truncated"]) == (records[0], records[-1], False)
    assert all(record == records[record["size"]] for record in kept)
    assert f"{5000 - len(kept):,} of 5,000 entries were left out" in fitted["cut"][0]
    assert results.fit({"entries": records[:100]}) == {"entries": records[:100]}


def test_a_short_error_is_not_cut_for_a_long_output():
    fitted = results.fit({"stdout": "é" * 100_000, "stderr": "why" * 1000})
    assert fitted["stderr"] == "why" * 1000 and fitted["cut"] == ["stdout: its middle was cut"]


_texts = st.builds(lambda text, times: text * times, st.text(max_size=3), st.sampled_from([1, 50, 3000]))
_values = st.recursive(
    _texts | st.integers(),
    lambda inner: (
        st.builds(lambda items, times: items * times, st.lists(inner, max_size=3), st.sampled_from([1, 8]))
        | st.dictionaries(_texts, inner, max_size=4)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(_values)
def test_whatever_a_guest_displays_is_bounded(value):
    assert len(json.dumps(results.fit({"outputs": [{"application/json": value}]}, 3000), ensure_ascii=False)) < 30_000


def test_deep_and_wide_values_are_bounded():
    deep, wide = [], "x" * 300
    for _ in range(500):
        deep = [deep]
    for _ in range(3):
        wide = {f"{key:0200}": wide for key in range(30)}
    assert "nested too deeply" in results.fit({"outputs": deep})["cut"][0]
    assert len(json.dumps(results.fit({"outputs": [wide]}))) < 2 * results.MAX_BYTES


@pytest.mark.parametrize(
    "written", ["canary", "A=canary", "A=canary@b.test", "sk-canary@b.test", "A@", "A@*", "A@b.test,"]
)
def test_a_wrong_secret_is_refused_and_never_quoted(written):
    with pytest.raises(SandboxError) as raised:
        secret_hosts([written])
    assert "canary" not in str(raised.value)


def test_a_secret_may_have_several_hosts():
    assert secret_hosts(["A@a.test,b.test:8443", "A@c.test"]) == {"A": ["a.test", "b.test:8443", "c.test"]}


def test_a_root_is_a_folder_that_holds_no_settings():
    with World() as world:
        for root in ("/", world.home, world.root, world.settings.parent, world.workspace / "missing", ""):
            with pytest.raises(SandboxError, match="cannot be a root"):
                make_grant(None, "default", [], [str(root)])
        assert make_grant(None, "default", [], ["~/project"]).roots == [str(world.workspace)]


def test_a_key_is_long_enough_and_never_quoted(tmp_path):
    file = tmp_path / "key"
    for key in ("", "canary", "canary with some spaces", "canary" * 1000):
        file.write_text(key)
        with pytest.raises(SandboxError) as raised:
            given_key(str(file))
        assert "canary" not in str(raised.value)
    file.write_text("\ufeffcanary-0123456789\r\n")
    assert given_key(str(file)) == "canary-0123456789"
