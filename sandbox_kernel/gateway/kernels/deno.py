"""What Deno's kernel needs besides Jupyter's protocol."""

import secrets

from ...outputs.bundles import as_dict
from ...planning import KernelCommand
from ...policy.packages import NPM_PREFIX
from ..relay import Message

KERNEL = KernelCommand(
    ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"],
    {"DENO_NO_UPDATE_CHECK": "1", "NO_COLOR": "1"},
    "tcp",
)
# Deno has no `require`. This one looks where Node would, and then among what `install npm` has added.
REQUIRE = f"""{{
  const {{ createRequire }} = process.getBuiltinModule("node:module");
  globalThis.require = (name) => {{
    const here = createRequire(Deno.cwd() + "/");
    try {{ here.resolve(name); }} catch {{ return createRequire("{NPM_PREFIX}/")(name); }}
    return here(name);
  }};
}}"""


class OutputMarker:
    """Deno says that it is idle while outputs still wait in its queue, and then credits them to the next request.

    So a marker is sent through the same queue, and the outputs have ended when that arrives.
    """

    def __init__(self) -> None:
        self._type = f"application/x-end-{secrets.token_hex(4)}"
        self.code = (
            f'void await Deno.jupyter.broadcast("display_data", {{data: {{"{self._type}": ""}}, metadata: {{}}}})'
        )

    def is_marker(self, message: Message) -> bool:
        return self._type in as_dict(message.content.get("data"))
