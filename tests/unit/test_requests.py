"""What a caller is told about a wrong request."""

import json

import pytest

from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.errors import SandboxError


@pytest.mark.parametrize(
    ("name", "body", "problem"),
    [
        ("create", {"secrets": {"KEY": "hunter2"}}, "each value of `secrets` must be an object, not text"),
        ("create", {"secrets": {"KEY": {"value": "x"}}}, "each value of `secrets` lacks the required field `hosts`"),
        ("create", {"nmae": "x"}, "it has the unknown field `nmae`"),
        ("exec", {"command": 1}, "`command` must be text or a list, not a whole number"),
        ("exec", [], "it must be an object, not a list"),
        ("history", {"limit": 0}, "`limit` must be a whole number >= 1"),
    ],
)
def test_a_wrong_argument_is_named_in_a_plain_sentence(name, body, problem):
    with pytest.raises(SandboxError) as refused:
        OPERATIONS[name].decode(json.dumps(body).encode())
    assert refused.value.message == f"The request for '{name}' is wrong: {problem}."
