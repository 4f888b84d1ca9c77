"""The host's record of a completion that is being generated."""

from dataclasses import dataclass, field

import numpy as np

from preferent.text.data.prefix_tree import TokenIds
from preferent.text.generation.backend import GenerationRequest
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import GREEDY_SAMPLE

_INITIAL_BUFFER_STEPS = 64


class UniformSampleStream:
    """The random numbers of one request: two for each step and member, however the members are scheduled."""

    def __init__(self, request: GenerationRequest) -> None:
        self._generator = np.random.default_rng(request.seed)
        self._samples = np.empty((0, request.group_size, 2), np.float32)

    def get_samples(self, member_index: int, first_step: int, step_count: int) -> np.ndarray:
        """Return (step_count, 2). The buffer doubles, so it follows the tokens and not the token limit."""
        while len(self._samples) < first_step + step_count:
            shape = max(len(self._samples), _INITIAL_BUFFER_STEPS), *self._samples.shape[1:]
            self._samples = np.concatenate([self._samples, self._generator.random(shape, np.float32)])
        return self._samples[first_step : first_step + step_count, member_index]


@dataclass(eq=False)
class SequenceState:
    """One member of a request. The three lists have an entry for each generated token."""

    request: GenerationRequest
    request_id: int
    member_index: int
    token_limit: int
    sample_stream: UniformSampleStream
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    is_stopped: bool = False

    @property
    def length(self) -> int:
        """The number of prompt tokens and generated tokens."""
        return len(self.request.prompt_ids) + len(self.token_ids)

    @property
    def last_token_id(self) -> int:
        return self.token_ids[-1] if self.token_ids else int(self.request.prompt_ids[-1])

    @property
    def is_finished(self) -> bool:
        return self.is_stopped or len(self.token_ids) >= self.token_limit

    def build_context_ids(self) -> TokenIds:
        return np.concatenate([self.request.prompt_ids, self.token_ids], dtype=np.int32, casting="unsafe")

    def count_remaining_steps(self, rope_threshold: int) -> int:
        """Beyond a length of `rope_threshold`, LongRoPE changes every key, which needs another prefill."""
        return min(self.token_limit - len(self.token_ids), rope_threshold + 1 - self.length)

    def get_uniform_samples(self, step_count: int) -> np.ndarray:
        if self.request.is_greedy:
            return np.full((step_count, 2), GREEDY_SAMPLE, np.float32)
        return self.sample_stream.get_samples(self.member_index, len(self.token_ids), step_count)

    def append_tokens(
        self, token_ids: list[int], log_probs: list[float], entropies: list[float], stop: StopCondition
    ) -> None:
        """Append the tokens up to the first that meets `stop`."""
        previous_length = len(self.token_ids)
        self.token_ids += token_ids
        self.log_probs += log_probs
        self.entropies += entropies
        if stop_length := stop.find_stop_length(self.token_ids, previous_length):
            self.is_stopped = True
            del self.token_ids[stop_length:], self.log_probs[stop_length:], self.entropies[stop_length:]


def build_sequences(request: GenerationRequest, request_id: int, token_limit: int) -> list[SequenceState]:
    sample_stream = UniformSampleStream(request)
    return [
        SequenceState(request, request_id, member_index, token_limit, sample_stream)
        for member_index in range(request.group_size)
    ]
