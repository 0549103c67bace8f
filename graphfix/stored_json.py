"""Reads the JSON that graphfix stores, and says in plain words what is wrong with other content.

Each function raises ValueError with the end of a sentence, which never quotes the content.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}


def parse(content: str | bytes, newest_version: int) -> dict[str, Any]:
    """The outermost object, whose "version" this graphfix can read."""
    try:
        data: dict[str, Any] = json.loads(content)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from error
        raise ValueError(f"it is not JSON at line {error.lineno}, column {error.colno}") from error
    except UnicodeDecodeError as error:
        raise ValueError("it is binary, or text that is not UTF-8") from error
    except (RecursionError, ValueError) as error:
        raise ValueError("it nests too deeply, or holds too long a number") from error
    if field(data, "version", int) > newest_version:
        raise ValueError("a newer graphfix wrote it; upgrade to read it")
    return data


def field(data: Any, name: str, *types: type) -> Any:
    if not isinstance(data, dict):
        raise ValueError(f'an object with "{name}" was expected')
    if name not in data:
        raise ValueError(f'"{name}" is missing')
    if type(data[name]) not in types:
        raise ValueError(f'"{name}" is not {" or ".join(_JSON_NAMES[kind] for kind in types)}')
    return data[name]


def strings(data: Any, name: str) -> tuple[str, ...]:
    items = tuple(field(data, name, list))
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f'"{name}" is not a list of strings')
    return items


def choice(data: Any, name: str, choices: Sequence[str]) -> str:
    value: str = field(data, name, str)
    if value not in choices:
        raise ValueError(f'"{name}" is none of {", ".join(choices)}')
    return value
