"""One episode in progress: its environment, its messages and its tokens."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from preferent.data.records import Example, Message
from preferent.errors import EnvError, RewardError
from preferent.rewards.episode import Episode, ToolError, ToolErrorKind, append_observation
from preferent.rewards.scoring import describe_exception, validate_scores
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.data.template import MALFORMED_CALL_NAME, get_function
from preferent.text.data.tool_results import ToolResultEncoder
from preferent.text.generation.backend import GenerationRequest, SampledCompletion
from preferent.text.rollout.call_scheduler import CallResult, Task
from preferent.text.rollout.tool import format_result
from preferent.text.rollout.toolset import Toolset
from preferent.text.rollout.trajectory import Trajectory

MAX_RESET_ATTEMPTS = 3
# The results of a turn take at most half of the remaining length, but each may have this many tokens.
_MIN_RESULT_TOKENS = 64
_MAX_ERROR_CHARACTERS = 1000
_MALFORMED_CALL_MESSAGE = "The tool call could not be parsed. Check its syntax."


class EpisodeContext(NamedTuple):
    """What all episodes of a command share. `max_length` limits a prompt and its episode together."""

    toolset: Toolset
    renderer: ChatRenderer
    result_encoder: ToolResultEncoder
    max_length: int


class EpisodeState:
    """The methods that return a `Task` yield users' code for a `CallScheduler` to run."""

    def __init__(
        self, context: EpisodeContext, example: Example, prompt_ids: TokenIds, seed: Sequence[int]
    ) -> None:
        self.example, self.prompt_ids, self._seed = example, prompt_ids, seed
        self._context, self._options = context, context.toolset.options
        self.environment_type = context.toolset.get_environment(example)
        self._environment: Any = None
        self._environment_reward: float | None = None
        self._observation = ""
        self._turns: list[SampledCompletion] = []
        self._result_ids: list[TokenIds] = []  # Those after each turn but the last
        self._messages: list[Message] = []
        self._call_count = 0
        self._errors: list[ToolError] = []
        self._reached_turn_limit = self._reached_length_limit = False

    def build_request(self, group_size: int = 1) -> GenerationRequest:
        """Each turn has its own seed, so that the order in which tools return changes no random number."""
        turn_number = len(self._turns) + 1
        token_ids = np.concatenate([self.prompt_ids, *self._list_segments()])
        is_final = turn_number == self._options.max_turns
        return GenerationRequest(token_ids, [*self._seed, turn_number], group_size, is_final=is_final)

    def reset_environment(self) -> Task[None]:
        """A failure here is not the model's, so it is retried and then stops the run."""
        assert self.environment_type
        for _ in range(MAX_RESET_ATTEMPTS):
            result = yield self.environment_type.factory
            if not (result.error or result.timed_out):
                self._environment = result.value
                result = yield partial(
                    result.value.reset, **self._context.toolset.get_reset_arguments(self.example)
                )
            if not (result.error or result.timed_out):
                return self._add_observation(result.value)
        raise EnvError(
            f"{self.example.location or 'A row'}: creating and resetting {self.environment_type.name} "
            f"{self._describe_failure(result)}, in {MAX_RESET_ATTEMPTS} attempts. "
            "Fix it and run the same command again."
        ) from result.error

    def handle_turn(self, completion: SampledCompletion) -> Task[bool]:
        """Record a sampled turn and run its calls in order. Return whether another turn follows."""
        self._turns.append(completion)
        self._messages.append(completion.message)
        if completion.truncated:
            return False
        results: list[Message] = []
        for call in completion.message.get("tool_calls", ()):
            function = get_function(call)
            content = yield from self._call_tool(function["name"], function["arguments"])
            call_id = {"tool_call_id": call["id"]} if "id" in call else {}
            results.append({"role": "tool", "name": function["name"], "content": content} | call_id)
        if not results and self._context.renderer.parser.has_call_opening(completion.text):
            self._call_count += 1
            content = self._record_error("malformed_call", MALFORMED_CALL_NAME, _MALFORMED_CALL_MESSAGE)
            results.append({"role": "tool", "name": MALFORMED_CALL_NAME, "content": content})
        if not results:
            return False
        # The last turn's calls have run, since they may change the environment.
        self._reached_turn_limit = len(self._turns) == self._options.max_turns
        return not self._reached_turn_limit and self._append_results(results)

    def score_environment(self) -> Task[None]:
        if not (self.environment_type and self.environment_type.has_reward):
            return
        name = self.environment_type.name

        def build_error(problem: str, _: int | None = None) -> RewardError:
            return RewardError(
                f"{self.example.location or 'A row'}: {name}.get_reward {problem}. It must return one finite "
                "number, or None. Fix it and run the same command again."
            )

        result = yield self._environment.get_reward
        if result.error or result.timed_out:
            raise build_error(self._describe_failure(result)) from result.error
        (score,) = validate_scores([result.value], 1, build_error, allow_missing=True).tolist()
        self._environment_reward = None if math.isnan(score) else score

    def build_trajectory(self) -> Trajectory:
        turns, segments = self._turns, self._list_segments()
        is_sampled = np.arange(len(segments)) % 2 == 0
        episode = Episode(
            messages=self._messages,
            observation=self._observation,
            last_turn_length=len(turns[-1].token_ids),
            tool_call_count=self._call_count,
            tool_errors=tuple(self._errors),
            reached_turn_limit=self._reached_turn_limit,
            environment_reward=self._environment_reward,
            environment=self._environment,
        )
        return Trajectory(
            token_ids=np.concatenate(segments),
            loss_mask=np.repeat(is_sampled, [len(segment) for segment in segments]),
            sampler_log_probs=np.concatenate([turn.log_probs for turn in turns]),
            entropy=float(
                np.average([turn.entropy for turn in turns], weights=[len(turn.token_ids) for turn in turns])
            ),
            text="\n".join(turn.text for turn in turns),
            messages=tuple(self._messages),
            finish_reason="length" if self._reached_length_limit else turns[-1].finish_reason,
            policy_version=min(turn.policy_version for turn in turns),
            episode=episode,
            prompt_ids=self.prompt_ids if self._observation else None,
        )

    def _list_segments(self) -> list[TokenIds]:
        """Return the token ids of the turns, alternating with those of their results."""
        segments = []
        for index, turn in enumerate(self._turns):
            segments += [turn.token_ids, *self._result_ids[index : index + 1]]
        return segments

    def _add_observation(self, observation: Any) -> None:
        assert self.environment_type
        source = f"{self.example.location or 'A row'}: {self.environment_type.name}.reset"
        try:
            self._observation = "" if observation is None else format_result(observation)
        except TypeError as error:
            raise EnvError(f"{source}: {error}.") from error
        if not self._observation:
            return
        example = replace(self.example, prompt=append_observation(self.example.prompt, self._observation))
        (self.prompt_ids,) = self._context.renderer.encode_prompts([example])
        if len(self.prompt_ids) >= self._context.max_length:
            raise EnvError(
                f"{source} returned text that extends the prompt to {len(self.prompt_ids):,} tokens, and the "
                f"limit is {self._context.max_length:,}. Shorten the text, or raise --max-length."
            )

    def _call_tool(self, name: str, arguments: dict[str, Any]) -> Task[str]:
        self._call_count += 1
        tools = self._context.toolset.get_tools(self.example)
        if name not in tools:
            return self._record_error(
                "unknown_tool", name, f"There is no tool {name}. Tools: {', '.join(tools)}."
            )
        try:
            arguments = tools[name].validate_arguments(arguments)
        except (TypeError, RecursionError) as error:
            return self._record_error("invalid_arguments", name, f"Invalid arguments for {name}: {error}")
        result = yield partial(tools[name].call, self._environment, arguments)
        if result.error or result.timed_out:
            kind: ToolErrorKind = "timeout" if result.timed_out else "exception"
            cause = "timed out" if result.timed_out else self._describe_failure(result)
            return self._record_error(kind, name, f"{name} {cause}")
        return result.value

    def _record_error(self, kind: ToolErrorKind, tool_name: str, message: str) -> str:
        """Return the content of the tool message."""
        message = format_result(message[:_MAX_ERROR_CHARACTERS])
        self._errors.append(ToolError(kind, tool_name, message))
        return json.dumps({"error": message}, ensure_ascii=False)

    def _describe_failure(self, result: CallResult) -> str:
        if result.error:
            return describe_exception(result.error)
        return f"timed out (--tool-timeout is {self._options.tool_timeout:g})"

    def _append_results(self, results: list[Message]) -> bool:
        """Return whether `results` leave a token for the next turn. If not, they are dropped."""
        encoder = self._context.result_encoder
        remaining_length = (
            self._context.max_length - len(self.prompt_ids) - sum(map(len, self._list_segments()))
        )
        max_tokens = min(
            self._options.max_tool_tokens, max(remaining_length // (2 * len(results)), _MIN_RESULT_TOKENS)
        )
        results = [
            result | {"content": encoder.truncate_text(result["content"], max_tokens)} for result in results
        ]
        token_ids = encoder.encode_results(self.example, results, int(self._turns[-1].token_ids[-1]))
        self._reached_length_limit = len(token_ids) >= remaining_length
        if not self._reached_length_limit:
            self._result_ids.append(token_ids)
            self._messages += results
        return not self._reached_length_limit
