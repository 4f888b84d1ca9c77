"""Loads `--tools` and `--environment`, which have TRL's signatures, and adds their definitions to rows."""

import inspect
import json
from annotationlib import Format
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from preferent.common.hashing import hash_text
from preferent.common.imports import import_user_function
from preferent.data.dataset import ExampleDataset
from preferent.data.errors import quote_values
from preferent.data.records import Example, Text, serialize_text
from preferent.errors import ConfigError, DataError, EnvError
from preferent.rewards.code_fingerprint import fingerprint_code
from preferent.rewards.environment_reward import EnvironmentReward
from preferent.rewards.scoring import describe_exception
from preferent.text.config import ToolOptions
from preferent.text.data.tokenized_dataset import extract_prompt
from preferent.text.rollout.tool import Tool

ENVIRONMENT_COLUMN = "environment"
# This many copies of one row are deliberate: the environment chooses each episode's task itself.
_MIN_DELIBERATE_COPIES = 6


class EnvironmentType:
    """`factory` is a class, or any function that returns a new instance."""

    def __init__(self, factory: Callable[[], Any], functions: list[Tool]) -> None:
        self.factory = factory
        try:
            instance = factory()
        except (Exception, SystemExit) as error:
            raise EnvError(
                f"--environment {getattr(factory, '__name__', factory)} {describe_exception(error)}. It must "
                "create an instance when it is called without arguments."
            ) from error
        self.instance_type, self.name = type(instance), type(instance).__name__
        if not callable(getattr(instance, "reset", None)):
            raise ConfigError(f"--environment {self.name} has no method reset. Add `reset(self, **row)`.")
        self.has_reward = callable(getattr(instance, "get_reward", None))
        # Listing the members of the instance would evaluate its properties.
        methods = [
            Tool(getattr(instance, name), "--environment", is_method=True)
            for name, _ in inspect.getmembers(type(instance), inspect.isfunction)
            if name not in ("reset", "get_reward") and not name.startswith("_")
        ]
        self.tools = _index_tools(functions + methods)
        self._reset_signature = inspect.signature(instance.reset, annotation_format=Format.STRING)

    def select_reset_arguments(self, row: dict[str, Any], location: str) -> dict[str, Any]:
        """Return the columns of `row` that `reset` accepts."""
        parameters = self._reset_signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in row.items() if name in parameters}
        else:
            arguments = row
        try:
            self._reset_signature.bind(**arguments)
        except TypeError as error:
            raise DataError(
                f"{location or 'A row'}: {self.name}.reset cannot take the columns {quote_values(row)} "
                f"({error}). Rename the parameter or the column."
            ) from error
        return arguments


class Toolset:
    """The tools and environments of a command. `reward` is None unless an environment has `get_reward`."""

    def __init__(self, options: ToolOptions) -> None:
        self.options = options
        functions = [_resolve_spec(spec, "--tools", "FUNCTION") for spec in options.tool_specs]
        tools = [Tool(function, "--tools") for function in functions]
        self._tools = _index_tools(tools)
        self._is_routed = isinstance(options.environment, Mapping)
        specs = options.environment if self._is_routed else {None: options.environment}
        self._environments = {
            name: EnvironmentType(_resolve_spec(spec, "--environment", "CLASS"), tools)
            for name, spec in specs.items()
            if spec is not None
        }
        environments = list(self._environments.values())
        self.has_environment = bool(environments)
        names = dict.fromkeys(environment.name for environment in environments if environment.has_reward)
        self.reward = EnvironmentReward("+".join(names)) if names else None

        # A run resumes after a fix to the code, but not with other definitions, which are in the prompts.
        tool_groups = [self._tools, *(environment.tools for environment in environments)]
        schemas = [[tool.schema for tool in group.values()] for group in tool_groups]
        self.fingerprints = {
            "tools": f"{hash_text(json.dumps(schemas)):016x}",
            "environment": " ".join(environment.name for environment in environments),
        }
        user_code: list[Any] = [*functions, *(environment.instance_type for environment in environments)]
        self.code_fingerprint = " ".join(map(fingerprint_code, user_code))

    def get_success_threshold(self, is_reward_learned: bool) -> float | None:
        """A reward model or a judge has no score that means success, unless the user sets one."""
        threshold = self.options.success_threshold
        return None if is_reward_learned and threshold == ToolOptions.success_threshold else threshold

    def get_environment(self, example: Example) -> EnvironmentType | None:
        if not self._is_routed:
            return self._environments.get(None)
        name = example.extra_columns.get(ENVIRONMENT_COLUMN)
        if not isinstance(name, str | int) or name not in self._environments:
            raise DataError(
                f"{example.location or 'A row'}: the column {ENVIRONMENT_COLUMN} is {name!r}, and must be "
                f"one of {quote_values(self._environments)}."
            )
        return self._environments[name]

    def get_tools(self, example: Example) -> dict[str, Tool]:
        environment = self.get_environment(example)
        return environment.tools if environment else self._tools

    def get_reset_arguments(self, example: Example) -> dict[str, Any]:
        environment = self.get_environment(example)
        assert environment
        row = example.extra_columns | {"prompt": example.prompt}
        if self._is_routed:
            del row[ENVIRONMENT_COLUMN]
        return deepcopy(environment.select_reset_arguments(row, example.location))

    def prepare_dataset(self, data: ExampleDataset) -> ExampleDataset:
        """Return a view of `data` whose prompts are message lists, with the tool definitions.

        With an environment, rows that share a prompt get a `task_key`, so that they can be held out apart.
        """
        view = data.map_examples(self._add_tools)
        if not self.has_environment:
            return view
        column_counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for example in view:
            self.get_reset_arguments(example)
            column_counts[_hash_prompt(example)][_hash_columns(example)] += 1
        varied_prompts = {key for key, counts in column_counts.items() if len(counts) > 1}
        copied_prompts = {
            key for key, counts in column_counts.items() if counts.total() >= _MIN_DELIBERATE_COPIES
        }
        return view.map_examples(partial(_add_task_key, varied_prompts, copied_prompts, data.fingerprint))

    def _add_tools(self, example: Example, _: int) -> Example:
        return replace(
            example,
            prompt=_convert_to_messages(extract_prompt(example), "user"),
            completions=tuple(_convert_to_messages(text, "assistant") for text in example.completions),
            tools=[tool.schema for tool in self.get_tools(example).values()] or None,
        )


def load_toolset(options: ToolOptions) -> Toolset | None:
    return Toolset(options) if options.uses_tools else None


def _resolve_spec(spec: Any, option: str, noun: str) -> Callable[..., Any]:
    function = spec if callable(spec) else import_user_function(str(spec), option)
    if function is None:
        raise ConfigError(
            f"{option} is {spec!r}, and must be FILE.py:{noun}, MODULE:{noun}, or a {noun.lower()} in Python."
        )
    return function


def _index_tools(tools: list[Tool]) -> dict[str, Tool]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ConfigError(f"{count} tools are named {name}. Rename one.")
    return {tool.name: tool for tool in tools}


def _convert_to_messages(text: Text, role: str) -> Text:
    return [{"role": role, "content": text}] if text and isinstance(text, str) else text


def _hash_prompt(example: Example) -> int:
    return hash_text(serialize_text(example.prompt, "user"))


def _hash_columns(example: Example) -> int:
    columns = {name: value for name, value in example.extra_columns.items() if value is not None}
    return hash_text(json.dumps(columns, sort_keys=True))


def _add_task_key(
    varied_prompts: set[int], copied_prompts: set[int], data_fingerprint: str, example: Example, index: int
) -> Example:
    if (prompt_hash := _hash_prompt(example)) in varied_prompts:
        return replace(example, task_key=f"{_hash_columns(example):016x}")
    return (
        replace(example, task_key=f"{data_fingerprint}:{index}") if prompt_hash in copied_prompts else example
    )
