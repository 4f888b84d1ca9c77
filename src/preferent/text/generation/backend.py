"""The interface of a generation backend, with its inputs and outputs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from preferent.data.records import Message
from preferent.text.data.prefix_tree import TokenIds

# "stop": a stop token or a stop string ended the completion. "length": a token limit did.
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """Only these settings apply, never a model's `generation_config`.

    A `temperature` of 0 is greedy decoding. `max_length` limits the prompt and the completion together.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    max_length: int = 2**30

    def to_dict(self) -> dict[str, Any]:
        """Return the form that the cache keys in `OUT.progress` hash."""
        return {
            "max_new_tokens": self.max_new_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop,
            "max_length": self.max_length,
        }


class SampledCompletion(NamedTuple):
    """One generated assistant turn."""

    token_ids: TokenIds  # (num_tokens,), with the stop token
    log_probs: np.ndarray  # (num_tokens,), after the temperature and before top-k and top-p
    entropy: float  # Mean per token
    text: str  # With the reasoning delimiters
    message: Message  # Parsed into content, reasoning and tool calls
    finish_reason: FinishReason
    policy_version: int

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def display_text(self) -> str:
        return format_display_text(self.text, self.finish_reason)


def format_display_text(text: str, finish_reason: FinishReason) -> str:
    return f"{text}…" if finish_reason == "length" else text


class GenerationRequest(NamedTuple):
    """`group_size` completions of one prompt. Their random numbers depend only on `seed` and `group_size`."""

    prompt_ids: TokenIds
    seed: Sequence[int]
    group_size: int = 1
    max_new_tokens: int | None = None  # Lowers the limit of the backend's `SamplingParams`.
    is_final: bool = False  # No later prompt extends the completions, so their KV cache is freed.
    is_greedy: bool = False  # Takes the most likely tokens, whatever the `SamplingParams`.


class FinishedCompletion(NamedTuple):
    request_id: int
    member_index: int  # In range(group_size)
    completion: SampledCompletion


class GenerationSession(Protocol):
    """A queue of requests, which are decoded together with one version of the weights.

    A prompt that extends an earlier prompt and its completion reuses their KV cache.
    """

    @property
    def has_pending(self) -> bool:
        """Whether a submitted request has a completion that `step` has not returned."""

    def submit(self, request: GenerationRequest) -> int:
        """Queue `request`, and return its id. Ids count from 0 in each session."""

    def step(self) -> list[FinishedCompletion]:
        """Decode a few tokens, and return the completions that ended, which may be none."""


class GenerationBackend(Protocol):
    """Samples from a policy. `factory.build_generation_backend` creates one.

    A subclass inherits `generate` and `run_requests`.
    """

    def open_session(self) -> AbstractContextManager[GenerationSession]:
        """Only one session may be open at a time. Leaving it discards its pending requests."""

    def update_weights(self, policy_version: int) -> None:
        """Sample from the model's current weights from now on, and tag completions with `policy_version`.

        `policy_version` is the number of optimizer steps that those weights have taken.
        """

    def generate(
        self, prompts: Sequence[TokenIds], group_size: int = 1, seeds: Sequence[Sequence[int]] | None = None
    ) -> list[list[SampledCompletion]]:
        """Return `group_size` completions for each prompt.

        A prompt's random numbers depend only on its entry of `seeds`, which defaults to its index.
        """
        seeds = seeds or [[index] for index in range(len(prompts))]
        pairs = zip(prompts, seeds, strict=True)
        return self.run_requests([GenerationRequest(ids, seed, group_size) for ids, seed in pairs])

    def run_requests(self, requests: Sequence[GenerationRequest]) -> list[list[SampledCompletion]]:
        """Return each request's completions, from one session."""
        completions = {}
        with self.open_session() as session:
            request_ids = [session.submit(request._replace(is_final=True)) for request in requests]
            while session.has_pending:
                for request_id, member_index, completion in session.step():
                    completions[request_id, member_index] = completion
        return [
            [completions[request_id, member_index] for member_index in range(request.group_size)]
            for request_id, request in zip(request_ids, requests, strict=True)
        ]
