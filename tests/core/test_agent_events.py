"""Which events and usage an agent may read."""

import asyncio

from sandbox_kernel.api.lifecycle import CREATE, STOP, AgentGrant
from sandbox_kernel.api.telemetry import ALL_EVENTS, EVENTS, USAGE
from sandbox_kernel.client import Session
from tests.support.fake_gateway import failure


async def test_an_agent_sees_only_its_own_and_what_is_shared(rig):
    async def seen():
        events = (await agent.invoke(ALL_EVENTS, {"follow": False, "limit": 100})).events
        used = (await agent.invoke(USAGE, {})).sandboxes
        return {(event.name, event.kind) for event in events}, {each.name for each in used}

    users = await rig.ask("create", name="users")
    with Session(AgentGrant(agent="helper")) as agent:
        await agent.invoke(CREATE, {"name": "own", "workspace": None})
        for operation, fields in ((STOP, {}), (EVENTS, {"sandbox": "users"})):
            assert "agent" in str(await failure(agent.invoke(operation, fields)))
        assert "no sandbox" in str(await failure(agent.invoke(EVENTS, {"folder": users.workspace})))
        own = {("own", "created"), (None, "permission-violated")}
        assert await seen() == (own, {"own"})
        assert (await rig.ask("events", "users")).events[-1].by == "helper"
        await rig.ask("share", "users", agent="helper")
        assert await seen() == (own | {("users", "created"), ("users", "permission-violated")}, {"own", "users"})
        items = []
        fields = {"sandbox": "users", "follow": True, "stream": True, "timeout": 60}
        following = asyncio.create_task(agent.invoke(EVENTS, fields, items.append))
        await asyncio.sleep(1)
        assert items
        await rig.ask("unshare", "users")
        assert (await failure(following)).reason == "forbidden"
        assert await seen() == (own, {"own"})
        await rig.ask("share", "users")
        await rig.ask("destroy", "users")
        assert await seen() == (own | {("users", "deleted")}, {"own"})
