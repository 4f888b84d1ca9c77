"""One tool: its JSON schema, the validation of a call's arguments, and its result as text."""

import inspect
import json
from annotationlib import Format
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from preferent.errors import ConfigError
from preferent.text.data.image_markers import flatten_content

_JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
}


class Tool:
    """A typed function with a Google-style docstring, or such a method of an environment (`is_method`)."""

    def __init__(self, function: Callable[..., Any], option: str, is_method: bool = False) -> None:
        from transformers.utils import get_json_schema

        try:
            self.schema: dict[str, Any] = get_json_schema(function)
        except Exception as error:  # Evaluating the annotations may raise anything.
            fix = " or start its name with an underscore" if is_method else ""
            raise ConfigError(
                f"{option}: {getattr(function, '__qualname__', function)} cannot be a tool ({error}). Give "
                f"it type hints and a docstring that describes each parameter under `Args:`{fix}."
            ) from error
        self.name: str = self.schema["function"]["name"]
        self._function = None if is_method else function
        self._signature = inspect.signature(function, annotation_format=Format.STRING)

    def validate_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `arguments` in the schema's types. Raise TypeError if they do not fit it."""
        self._signature.bind(**arguments)
        properties = self.schema["function"]["parameters"]["properties"]
        return {
            name: _convert_argument(name, value, properties.get(name, {}))
            for name, value in deepcopy(arguments).items()
        }

    def call(self, environment: Any, arguments: dict[str, Any]) -> str | Awaitable[str]:
        function = getattr(environment, self.name) if self._function is None else self._function
        result = function(**arguments)
        return _await_text(result) if inspect.isawaitable(result) else format_result(result)


def format_result(result: Any) -> str:
    """Return `str(result)`, as TRL does, or the text of a list of content blocks."""
    blocks = result if isinstance(result, list) else []
    types = {str(block.get("type")) if isinstance(block, dict) else "" for block in blocks}
    if "image" in types and types <= {"image", "text"}:
        raise TypeError("it returned an image, and only text is supported")
    if types == {"text"} and all("text" in block for block in blocks):
        result = "".join(str(block["text"]) for block in blocks)
    # A tokenizer rejects unpaired surrogates, and a text part cannot hold an image marker.
    return flatten_content([{"type": "text", "text": str(result).encode(errors="replace").decode()}])


async def _await_text(result: Awaitable[Any]) -> str:
    return format_result(await result)


def _convert_argument(name: str, value: Any, schema: dict[str, Any]) -> Any:
    """Some call syntaxes do not quote strings, so the schema decides whether 42 is one."""
    type_name = str(schema.get("type"))
    if value is None or type_name not in _JSON_TYPES:
        return value
    if type_name == "string":
        value = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    elif isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if type_name == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, _JSON_TYPES[type_name]):
        raise TypeError(f"{name} is {value!r}, and must be of type {type_name}")
    if value not in schema.get("enum", [value]):
        raise TypeError(f"{name} is {value!r}, and must be one of {schema['enum']}")
    return value
