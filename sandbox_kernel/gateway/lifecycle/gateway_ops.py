"""The operations on the gateway itself, and on a caller's connection to it."""

import asyncio
import contextlib
import tempfile
from dataclasses import replace

from ... import planning
from ...api import messages as m
from ...api.commands import Exec
from ...api.lifecycle import (
    DOCTOR,
    NARROW,
    PING,
    STOP,
    VARIABLES,
    AgentGrant,
    CreateSandbox,
    Diagnose,
    Diagnosis,
    DoctorCheck,
    ListRequiredEnv,
    RequiredEnv,
)
from ...engines.base import EngineRepairable
from ...errors import SandboxError
from ...hostfs.settings_files import load_for_sandbox, load_settings
from ...policy import values
from ...policy.access import Principal, Role
from ...policy.values import argument
from ...store.repair import check_all
from ..call import Call, pair
from ..commands import ops
from . import ops as lifecycle

_SELF_TEST = """\
import os, socket, sys, ipykernel
assert sys.argv[1:] or [name for _, name in socket.if_nameindex()] == ["lo"], "the box has a network interface"
open("written", "w").close()
print(ipykernel.__version__)
"""


async def diagnose(call: Call, request: Diagnose) -> Diagnosis:
    """Check the stores and the settings, and try a box on each engine and in each region."""
    stores, can_start = await asyncio.to_thread(check_all, call.gateway.runtime_paths)
    if not can_start:
        return Diagnosis(False, stores)
    settings, files = await asyncio.to_thread(
        load_settings, request.caller, request.profile, {}, call.gateway.write_history
    )
    # This refuses a profile whose name seems misspelt. Warnings about settings come later, in each box's notes.
    create = CreateSandbox(caller=request.caller, profile=request.profile)
    await asyncio.to_thread(load_for_sandbox, create, request.caller, call.gateway.write_history)
    # An unusable secret would otherwise be reported as the failure of every engine.
    await asyncio.to_thread(planning.plan_secrets, settings.profile, request.caller, lambda path: True)
    checks = [DoctorCheck(name="settings", ok=True, message=", ".join(files) or "no sandbox.toml; using the defaults")]
    ok = False
    engines = () if settings.profile.region else call.gateway.engines.names_to_check(settings.profile.engine)
    for engine in engines:
        check = await _try_box(call, request, engine, {"engine": engine})
        checks.append(check)
        ok |= check.ok and settings.profile.engine in ("auto", engine)
    for region in settings.regions:
        check = await _try_box(call, request, f"region {region}", {"region": region})
        checks.append(check)
        ok |= check.ok and settings.profile.region == region
    return Diagnosis(ok, [*checks, *stores])


async def _try_box(call: Call, request: Diagnose, name: str, keys: dict[str, str]) -> DoctorCheck:
    """Start a sandbox with these profile keys, run the self-test in it, and destroy it."""
    with tempfile.TemporaryDirectory() as folder:
        create = CreateSandbox(
            caller=request.caller,
            profile=request.profile,
            overrides={**keys, "workspace": "none", "volumes": {}, "snapshot": "", "keep": False},
            workspace=folder,
        )
        try:
            async with contextlib.AsyncExitStack() as stack:
                sandbox = await call.gateway.create(create, call.principal, call.progress)
                stack.push_async_callback(call.gateway.destroy, sandbox)
                inner = replace(call, addressed=sandbox)
                # An argument skips the test for interfaces. An engine that leaves one checks its isolation itself.
                arguments = ["cut off"] if sandbox.box and sandbox.box.connection.box.has_interface else []
                result = await ops.execute(inner, Exec(command=["python", "-c", _SELF_TEST, *arguments]))
                status = lifecycle.describe(sandbox)
        except SandboxError as error:
            fix = error.commands if isinstance(error, EngineRepairable) else []
            return DoctorCheck(name=name, ok=False, message=error.message, hint=error.hint, fix=fix)
    if result.exit_code:
        last_line = (result.stderr.strip().splitlines() or [f"status {result.exit_code}"])[-1]
        hint = f"Install ipykernel in the image {status.image}." if "ipykernel" in last_line else ""
        return DoctorCheck(
            name=name, ok=False, message=f"A box starts, but its self-test fails: {last_line}", hint=hint
        )
    best_effort = [key for key, limit in status.limits.items() if not limit.enforced]
    notes = [f"Best-effort limits: {', '.join(best_effort)}."] if best_effort else []
    message = f"{status.isolation}; Python {status.python}, ipykernel {result.stdout.strip()}"
    return DoctorCheck(name=name, ok=True, message=message, hint=" ".join(notes + status.notes))


async def ping(call: Call, request: m.Request) -> m.Nothing:
    return m.Nothing()


async def variables(call: Call, request: ListRequiredEnv) -> RequiredEnv:
    """List the environment variables and secrets that a client must send for a profile."""
    write_history = call.gateway.write_history
    return await asyncio.to_thread(
        planning.required_env, request.caller, request.profile, write_history, request.overrides, call.gateway.engines
    )


async def narrow(call: Call, request: AgentGrant) -> m.Nothing:
    """Turn this connection into an MCP client's, with only the rights in the grant. This cannot be undone."""
    argument("agent's name", values.name, request.agent)
    request.roots = [await asyncio.to_thread(call.host_path, root) for root in request.roots]
    call.client.principal = Principal(Role.AGENT, call.principal.owner, agent=request.agent)
    call.client.grant = request
    return m.Nothing()


async def stop(call: Call, request: m.Request) -> m.Nothing:
    call.gateway.stopping.set()
    return m.Nothing()


HANDLERS = [
    pair(DOCTOR, diagnose),
    pair(PING, ping),
    pair(VARIABLES, variables),
    pair(STOP, stop),
    pair(NARROW, narrow),
]
