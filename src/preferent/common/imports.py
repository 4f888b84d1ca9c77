"""Imports a user's function, specified as FILE.py:FUNCTION or MODULE:FUNCTION."""

import importlib
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from typing import Any

from preferent.errors import ConfigError

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_file_namespaces: ContextVar[dict[Path, dict[str, Any]]] = ContextVar("file_namespaces")


@contextmanager
def share_user_files() -> Iterator[None]:
    """Run each file once in this block, so that its tools and rewards share its global variables."""
    token = _file_namespaces.set({})
    try:
        yield
    finally:
        _file_namespaces.reset(token)


def import_user_function(spec: str, option: str) -> Callable[..., Any] | None:
    """Import the function that `spec`, the value of `option`, names. Return None for any other syntax."""
    location, _, name = spec.rpartition(":")
    if spec.endswith(".py"):
        raise ConfigError(f"{option} {spec} names no function. Write {spec}:FUNCTION.")
    is_file = location.endswith(".py")
    is_module = _DOTTED_NAME.fullmatch(location) and _DOTTED_NAME.fullmatch(name) and not Path(spec).exists()
    if not (is_file or is_module):
        return None
    # As under `python`, a file can import from its own directory, and a module from the working directory.
    path = Path(location).expanduser()
    sys.path.insert(0, directory := str(path.resolve().parent if is_file else Path.cwd()))
    first_name, *attribute_names = name.split(".")
    try:
        if is_file:
            namespaces = _file_namespaces.get({})
            if path.resolve() not in namespaces:
                namespaces[path.resolve()] = runpy.run_path(str(path), run_name=path.stem)
            root = namespaces[path.resolve()].get(first_name)
        else:
            root = getattr(importlib.import_module(location), first_name, None)
        function = reduce(lambda owner, attribute: getattr(owner, attribute, None), attribute_names, root)
    except (Exception, SystemExit) as error:
        problem = "does not run" if is_file else "cannot be imported"
        raise ConfigError(
            f"{option} {spec}: {location} {problem}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(directory)
    if not callable(function):
        raise ConfigError(f"{option} {spec}: {location} has no function {name}.")
    return function
