"""The table as the magics need it. It is plain data, so that it can be delivered to a guest."""

from dataclasses import asdict
from typing import Any

from .fields import explanations, fields
from .messages import Addressed
from .operations import offered


def grammar() -> list[dict[str, Any]]:
    return [
        {
            "name": operation.name,
            "words": list(operation.words),
            "summary": operation.summary,
            "guest": operation.guest,
            "positional": list(operation.positional),
            "text": operation.text,
            "addressed": issubclass(operation.request, Addressed),
            "streams": "stream" in operation.request.__struct_fields__,
            "fields": [
                {**asdict(field), "help": explanations(operation.request).get(field.name, "")}
                for field in fields(operation.request)
                if field.kind != "other" and field.name != "sandbox"
            ],
        }
        for operation in offered("magic")
    ]
