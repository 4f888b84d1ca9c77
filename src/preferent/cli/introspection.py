"""The library's commands, and each command's options in the groups that its help shows."""

import ast
import sys
from collections.abc import Iterable
from dataclasses import MISSING, fields
from functools import cache
from inspect import get_annotations, getsource
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import preferent
from preferent.commands import LAZY_COMMAND_GROUPS, Command

REQUIRED_GROUP = "Required"


class OptionDescription(NamedTuple):
    """`default` is `dataclasses.MISSING` for a required option."""

    name: str
    annotation: Any
    default: Any
    help: str
    group: str


def describe_command_groups() -> dict[str, str]:
    """The first docstring line of each group of commands. A lazy group is not imported for it."""
    docstrings = {
        name: member.__doc__
        for name, member in vars(preferent).items()
        if name in preferent.__all__ and isinstance(member, ModuleType | SimpleNamespace)
    }
    for name in LAZY_COMMAND_GROUPS:
        source = (Path(preferent.__file__).parent / name / "__init__.py").read_bytes()
        docstrings[name] = ast.get_docstring(ast.parse(source))
    return {name: (docstrings[name] or "").partition("\n")[0] for name in sorted(docstrings)}


def get_commands(group_names: Iterable[str] | None = None) -> dict[tuple[str, ...], Command]:
    """The top-level commands and those of `group_names`, by default all groups.

    A key is the command's words on the command line, such as ("control", "q-learning").
    """
    group_names = describe_command_groups() if group_names is None else group_names
    namespaces = {(): preferent} | {(name,): getattr(preferent, name) for name in group_names}
    return {
        (*prefix, name.replace("_", "-")): member
        for prefix, namespace in namespaces.items()
        for name, member in vars(namespace).items()
        if isinstance(member, Command)
    }


def describe_options(config_class: Any) -> list[OptionDescription]:
    """The fields of `config_class`: the required ones first, and then the others by group.

    An option's group is the `help_group` of the most basic class that declares it, and its help is the
    docstring in the most derived one.
    """
    options = []
    for field in fields(config_class):
        declaring_classes = [cls for cls in config_class.__mro__ if field.name in get_annotations(cls)]
        docstrings = (_read_field_docstrings(cls).get(field.name) for cls in declaring_classes)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        group = (
            REQUIRED_GROUP if default is MISSING else vars(declaring_classes[-1]).get("help_group", "Options")
        )
        options.append(
            OptionDescription(field.name, field.type, default, next(filter(None, docstrings), ""), group)
        )
    # Derived classes come last among the fields, and hold the options that are specific to the command.
    group_order = list(dict.fromkeys([REQUIRED_GROUP, *(option.group for option in reversed(options))]))
    return sorted(options, key=lambda option: group_order.index(option.group))


@cache
def _read_field_docstrings(config_class: type) -> dict[str, str]:
    """The string literal after each field, which Python does not keep at run time."""
    (definition,) = (
        node
        for node in _parse_module(config_class.__module__).body
        if isinstance(node, ast.ClassDef) and node.name == config_class.__name__
    )
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                docstrings[name] = " ".join(docstring.split())
    return docstrings


@cache
def _parse_module(module_name: str) -> ast.Module:
    return ast.parse(getsource(sys.modules[module_name]))
