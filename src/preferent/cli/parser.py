"""Builds one shell command for each library command, with its config's fields as options."""

import gc
import inspect
import json
import sys
import tomllib
from collections.abc import Callable
from dataclasses import MISSING
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import preferent
from preferent.cli.introspection import (
    OptionDescription,
    describe_command_groups,
    describe_options,
    get_commands,
)
from preferent.commands import Command
from preferent.common.config import format_cli_flag
from preferent.errors import ConfigError


def parse_arguments(arguments: list[str]) -> Callable[[], Any]:
    """Return the call that `arguments` request."""
    app = App(
        name="preferent",
        help="Train a model on what people prefer, and learn whether it worked.",
        help_epilogue="Every option can also come from --config FILE.toml, which the command line overrides.",
        help_format="plaintext",
        version=lambda: version("preferent"),
        default_parameter=Parameter(negative_iterable=(), negative_none=(), consume_multiple=True),
    )
    group_descriptions = describe_command_groups()
    for name, description in group_descriptions.items():
        app.command(App(name=name, help=description))
    selected_command = None
    for words, command in get_commands(group_descriptions.keys() & arguments[:1]).items():
        leading_words, remaining = arguments[: len(words)], arguments[len(words) :]
        is_selected = tuple(leading_words) == words
        # The other commands only appear in lists, so they need no options.
        stub = _build_stub(describe_options(command.config) if is_selected else [])
        parent = app[words[0]] if len(words) > 1 else app
        parent.command(stub, name=words[-1], help=command.__doc__)
        if is_selected:
            selected_command, selected_stub = command, stub
            if command.positional and remaining and not remaining[0].startswith("-"):
                arguments = [*leading_words, format_cli_flag(command.positional), *remaining]
    app.command(preferent.report, name="report")
    function, bound, _ = app.parse_args(
        _expand_config_file(arguments), exit_on_error=False, print_error=False
    )
    if selected_command and function is selected_stub:
        return partial(_run_command, selected_command, selected_command.config(**bound.kwargs))
    return partial(function, *bound.args, **bound.kwargs)


def _build_stub(options: list[OptionDescription]) -> Callable[..., None]:
    """A function that is never called. Its signature gives cyclopts the options, with help and groups."""
    titles = dict.fromkeys(option.group for option in options)
    groups = {title: Group(title, sort_key=index) for index, title in enumerate(titles)}
    parameters = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if option.default is MISSING else option.default,
            annotation=Annotated[option.annotation, Parameter(help=option.help, group=groups[option.group])],
        )
        for option in options
    ]

    def stub(**_: Any) -> None: ...

    stub.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    stub.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return stub


def _run_command(command: Command, config: Any) -> Any:
    _import_without_gc(command)
    return command.run(config)


def _import_without_gc(command: Command) -> None:
    """Exempt the libraries from garbage collection, now and at exit. Users' code is imported later."""
    gc.disable()
    try:
        command.import_function()
        # Triton's bindings would report their frozen types as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
    finally:
        gc.enable()


def _expand_config_file(arguments: list[str]) -> list[str]:
    """Replace `--config FILE` with those of the file's options that `arguments` lack."""
    flags = [argument.partition("=")[0] for argument in arguments]
    if "--config" not in flags:
        return arguments
    arguments = list(arguments)
    index = flags.index("--config")
    path = arguments.pop(index).partition("=")[2]
    if not path and index < len(arguments):
        path = arguments.pop(index)
    try:
        options = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"--config {path} is not a readable TOML file: {error}") from error
    for name, value in options.items():
        if format_cli_flag(name) not in flags and format_cli_flag(f"no_{name}") not in flags:
            arguments += [f"{format_cli_flag(name)}={item}" for item in _list_argument_values(value)]
    return arguments


def _list_argument_values(value: Any) -> list[Any]:
    """A TOML table becomes KEY=VALUE items, and an array becomes its items."""
    if isinstance(value, dict):
        return [
            f"{key}={item if isinstance(item, str) else json.dumps(item, default=str)}"
            for key, item in value.items()
        ]
    return value if isinstance(value, list) else [value]
