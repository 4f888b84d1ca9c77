"""A user's reward function in TRL's signature, synchronous or asynchronous."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from preferent.common.event_loop import discard_event_loop, submit_awaitable
from preferent.data.errors import quote_values
from preferent.data.images import load_prompt_images
from preferent.data.records import Example
from preferent.errors import RewardError, UserError
from preferent.rewards.base import RewardContext, RewardFunction
from preferent.rewards.code_fingerprint import fingerprint_code
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.scoring import describe_exception

_BUILT_IN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# Not in TRL, so a function receives these only if it declares them.
_OPT_IN_ARGUMENTS = ("completion_messages", "completion_truncated")
# Decoding takes time, so these too are passed only if they are declared.
_IMAGE_ARGUMENTS = {"images", "image"}
_MESSAGE_LISTS_ANNOTATION = re.compile(r"(list|sequence)\[(\w+\.)*(list|sequence)\[", re.IGNORECASE)
_FACTORY_HINT = (
    "If it is a factory, call it in a file (`my_reward = FACTORY(...)`) and pass --reward FILE.py:my_reward."
)
_STRING_HINT = (
    "The prompts are strings, so `completions` are strings too. For message lists, annotate the parameter "
    "as `completions: list[list[dict]]`."
)


class FunctionReward(RewardFunction):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        self.code_fingerprint = fingerprint_code(function)
        # A torch module's `__call__` accepts anything.
        target = getattr(function, "forward", function)
        self._parameters = inspect.signature(target, annotation_format=Format.STRING).parameters
        self._accepts_any_keyword = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()
        )
        annotation = self._parameters["completions"].annotation if "completions" in self._parameters else ""
        self._requires_messages = bool(
            _MESSAGE_LISTS_ANNOTATION.search(str(annotation)) and not re.search(r"\||Union", str(annotation))
        )
        # The columns of the whole dataset, so that the arguments do not depend on a batch's rows.
        self._column_names: dict[str, None] = {}

    def validate(self, examples: Sequence[Example]) -> list[str]:
        column_names = dict.fromkeys(name for example in examples for name in _get_columns(example))
        self._column_names |= column_names
        available_names = {
            *self._column_names,
            *_BUILT_IN_ARGUMENTS,
            *_OPT_IN_ARGUMENTS,
            *_IMAGE_ARGUMENTS,
            "environments",
        }
        missing_names = [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and name not in available_names
        ]
        if missing_names:
            is_reward = not self._parameters.keys().isdisjoint(available_names)
            raise RewardError(
                f"The reward {self.name} requires {quote_values(missing_names)}, but the data has no such "
                f"column (other columns: {quote_values(self._column_names) or 'none'}; also available: "
                f"{', '.join(_BUILT_IN_ARGUMENTS)}). "
                f"{'Rename the parameter or the column.' if is_reward else _FACTORY_HINT}"
            )
        return []

    def score(self, groups: Sequence[CompletionGroup], context: RewardContext) -> Any:
        return self.submit(groups, context)()

    def submit(self, groups: Sequence[CompletionGroup], context: RewardContext) -> Callable[[], Any]:
        """An asynchronous function runs in the background until its result is requested."""
        future = self._start_call(groups, context)
        return partial(self._get_result, future, groups, context)

    def _start_call(self, groups: Sequence[CompletionGroup], context: RewardContext) -> Future:
        arguments = self._build_arguments(groups, context)
        future: Future = Future()
        try:
            result = self._function(**arguments)
        except (Exception, SystemExit) as error:
            future.set_exception(error)
            return future
        if inspect.isawaitable(result):
            return submit_awaitable(result)
        future.set_result(result)
        return future

    def _get_result(self, future: Future, groups: Sequence[CompletionGroup], context: RewardContext) -> Any:
        error = _wait_for_exception(future)
        if isinstance(error, UserError):
            raise error
        if error:
            has_indexed_string = isinstance(error, TypeError) and "string indices" in str(error)
            hint = _STRING_HINT if has_indexed_string and isinstance(groups[0].example.prompt, str) else ""
            completion = self._find_failing_completion(groups, context)
            raise self.build_error(describe_exception(error), completion, hint) from error
        if callable(future.result()):
            raise RewardError(
                f"The reward {self.name} returned a function instead of scores. {_FACTORY_HINT}"
            )
        return future.result()

    def _find_failing_completion(self, groups: Sequence[CompletionGroup], context: RewardContext) -> str:
        for group in groups:
            for index, text in enumerate(group.texts):
                future = self._start_call([group.select([index])], RewardContext(context.trainer_state))
                if _wait_for_exception(future):
                    return text
        return groups[0].texts[0]

    def _build_arguments(self, groups: Sequence[CompletionGroup], context: RewardContext) -> dict[str, Any]:
        if self._requires_messages:
            groups = [_convert_prompt_to_messages(group) for group in groups]
        examples = [group.example for group in groups for _ in group.texts]
        rows = [_get_columns(example) for example in examples]
        column_names = self._column_names | dict.fromkeys(name for row in rows for name in row)
        arguments: dict[str, Any] = {name: [row.get(name) for row in rows] for name in column_names}
        arguments |= {
            "prompts": [prompt for group in groups for prompt in group.get_prompts()],
            "completions": [completion for group in groups for completion in group.get_trl_completions()],
            "completion_ids": [ids for group in groups for ids in group.token_ids],
            "trainer_state": context.trainer_state,
            "log_metric": context.log_metric,
            "log_extra": context.log_extra,
        }
        environments = [episode.environment for group in groups for episode in group.episodes]
        if any(environment is not None for environment in environments):
            arguments["environments"] = environments
        opt_in_arguments: dict[str, Any] = {
            "completion_messages": [dict(message) for group in groups for message in group.get_messages()],
            "completion_truncated": [flag for group in groups for flag in group.get_truncated()],
        }
        if not _IMAGE_ARGUMENTS.isdisjoint(self._parameters):
            opt_in_arguments |= _load_image_arguments(groups)
        if self._accepts_any_keyword:
            return {
                name: opt_in_arguments[name] for name in opt_in_arguments.keys() & self._parameters
            } | arguments
        return {
            name: value for name, value in (opt_in_arguments | arguments).items() if name in self._parameters
        }


def _get_columns(example: Example) -> dict[str, Any]:
    return {"tools": example.tools} | example.extra_columns if example.tools else example.extra_columns


def _load_image_arguments(groups: Sequence[CompletionGroup]) -> dict[str, list[Any]]:
    images = [
        item for group in groups for item in [load_prompt_images(group.example.prompt)] * len(group.texts)
    ]
    return {"images": images, "image": [item[0] if item else None for item in images]}


def _convert_prompt_to_messages(group: CompletionGroup) -> CompletionGroup:
    if not isinstance(prompt := group.example.prompt, str):
        return group
    return group._replace(example=replace(group.example, prompt=[{"role": "user", "content": prompt}]))


def _wait_for_exception(future: Future) -> BaseException | None:
    try:
        # On Windows, signal handlers do not run during a wait without a timeout.
        while not wait([future], timeout=1).done:
            pass
    except KeyboardInterrupt:
        future.cancel()
        discard_event_loop()
        raise
    return future.exception()
