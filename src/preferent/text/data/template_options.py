"""The chat template's options: from the command line, from an earlier stage, and from a row's columns."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from preferent.data.records import Example
from preferent.errors import ConfigError
from preferent.text.data.template import RenderError
from preferent.text.data.tool_template import TOOL_TEMPLATE_OPTION, add_tool_support

NAMED_TEMPLATES = ("auto", "none", TOOL_TEMPLATE_OPTION)
_KWARGS_COLUMN = "chat_template_kwargs"
# Parameters of `apply_chat_template` itself, and variables that the renderer sets.
_RESERVED_KWARGS = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "self",
        "tokenize",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    }
)


class TemplateConfig(Protocol):
    """The options of a command that select and parameterize the chat template."""

    @property
    def chat_template(self) -> str: ...

    @property
    def system_prompt(self) -> str | None: ...

    def get_template_kwargs(self) -> dict[str, Any]: ...

    def get_processor_kwargs(self) -> dict[str, Any]: ...


class TemplateOptions(NamedTuple):
    kwargs: dict[str, Any]
    system_prompt: str


def apply_template_options(
    tokenizer: Any, chat_template: str, kwargs: Mapping[str, Any], system_prompt: str | None
) -> TemplateOptions:
    """Merge the options into those saved with `tokenizer`, and store the result there for later stages."""
    saved = tokenizer.init_kwargs
    if chat_template != "auto":
        saved["bare_strings"] = chat_template == "none"
    if chat_template not in ("auto", "none"):
        is_file = chat_template not in NAMED_TEMPLATES
        source = _read_template_file(Path(chat_template)) if is_file else add_tool_support(tokenizer)
        if source != tokenizer.chat_template:
            tokenizer.chat_template, tokenizer.response_template = source, None
    _validate_kwargs(kwargs, get_template_text(tokenizer))
    if kwargs:
        saved["default_template_kwargs"] = {**saved.get("default_template_kwargs", {}), **kwargs}
    if system_prompt is not None:
        saved["default_system_prompt"] = system_prompt
    return TemplateOptions(saved.get("default_template_kwargs", {}), saved.get("default_system_prompt", ""))


def get_template_text(tokenizer: Any) -> str:
    """Return the source of all the tokenizer's chat templates."""
    source = tokenizer.chat_template or ""
    return "\n".join(source.values()) if isinstance(source, dict) else source


def get_row_kwargs(example: Example) -> dict[str, Any]:
    """Return the row's `chat_template_kwargs` without null values, which Arrow adds for absent keys."""
    value = example.extra_columns.get(_KWARGS_COLUMN)
    if not value:
        return {}
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "{}") or {}
        except ValueError as error:
            raise RenderError(f"`{_KWARGS_COLUMN}` is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise RenderError(f"`{_KWARGS_COLUMN}` must be a JSON object, not a {type(value).__name__}")
    kwargs = {key: item for key, item in value.items() if item is not None}
    if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
        raise RenderError(f"`{_KWARGS_COLUMN}` sets `{reserved[0]}`, which is not a template option")
    return kwargs


def _read_template_file(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = "is not readable UTF-8 text" if path.is_file() else "is not a file"
        raise ConfigError(
            f"--chat-template must be auto, none, tools or a Jinja file; {path} {cause}."
        ) from error


def _validate_kwargs(kwargs: Mapping[str, Any], template_text: str) -> None:
    """A misspelled key would otherwise have no effect and no error."""
    identifiers = set(re.findall(r"\w+", template_text)) - _RESERVED_KWARGS if kwargs else set()
    for key in kwargs:
        if key in _RESERVED_KWARGS:
            raise ConfigError(
                f"--template-kwargs cannot set `{key}`, which is not a template option. Remove it."
            )
        if key not in identifiers:
            suggestions = get_close_matches(key, sorted(identifiers), 1, cutoff=0.75)
            hint = (
                f"Did you mean `{suggestions[0]}`?" if suggestions else "Remove it, or give --chat-template."
            )
            raise ConfigError(f"--template-kwargs sets `{key}`, which the chat template never reads. {hint}")
