"""The operations on the gateway itself, and on a caller's connection to it."""

import asyncio

from ... import planning
from ...api import messages as m
from ...api.lifecycle import NARROW, PING, STOP, VARIABLES, AgentGrant, ListRequiredEnv, RequiredEnv
from ...policy import values
from ...policy.access import Principal, Role
from ..call import Call, argument, pair


async def ping(call: Call, request: m.Request) -> m.Nothing:
    return m.Nothing()


async def variables(call: Call, request: ListRequiredEnv) -> RequiredEnv:
    marks = call.gateway.marks
    return await asyncio.to_thread(planning.required_env, request.caller, request.profile, marks, request.overrides)


async def narrow(call: Call, request: AgentGrant) -> m.Nothing:
    argument("agent's name", values.name, request.agent)
    request.roots = [await asyncio.to_thread(call.host_path, root) for root in request.roots]
    call.client.principal = Principal(Role.AGENT, call.principal.owner, agent=request.agent)
    call.client.terms = request
    return m.Nothing()


async def stop(call: Call, request: m.Request) -> m.Nothing:
    call.gateway.stopping.set()
    return m.Nothing()


HANDLERS = [pair(PING, ping), pair(VARIABLES, variables), pair(STOP, stop), pair(NARROW, narrow)]
