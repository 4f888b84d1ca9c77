"""The generation backend that sends token ids to a vLLM server, and receives token ids and log-probs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from preferent.errors import ConfigError
from preferent.text.data.image_tokens import FIRST_IMAGE_ID
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.generation.backend import (
    FinishedCompletion,
    GenerationBackend,
    GenerationRequest,
    GenerationSession,
    SamplingParams,
)
from preferent.text.generation.completion_builder import CompletionBuilder
from preferent.text.generation.vllm_client import SubmitFunction, VLLMClient

COMPLETIONS_PATH = "/v1/completions"
_POLL_INTERVAL_SECONDS = 0.01


class ServedPolicy(NamedTuple):
    """How requests select one version of the weights. `cache_salt` isolates its prefix cache entries."""

    model_name: str
    cache_salt: str
    version: int = 0


class ServerSample(NamedTuple):
    token_ids: TokenIds  # (num_tokens,), with the stop token
    log_probs: np.ndarray  # (num_tokens,)
    is_stopped: bool


def build_request_body(
    policy: ServedPolicy, prompt_ids: TokenIds, seed: Sequence[int], count: int, params: SamplingParams
) -> dict[str, Any]:
    """Every sampling parameter is explicit, since the server's defaults come from the model's files."""
    require_text_tokens(prompt_ids)
    return {
        "model": policy.model_name,
        "cache_salt": policy.cache_salt,
        "prompt": prompt_ids.tolist(),
        "n": count,
        # The server adds each completion's index, and the sum must fit a signed 64-bit integer.
        "seed": int(np.random.SeedSequence(list(seed)).generate_state(1, np.uint64)[0]) >> 2,
        "max_tokens": params.max_new_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop": list(params.stop),
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def require_text_tokens(token_ids: TokenIds) -> None:
    if token_ids.max() >= FIRST_IMAGE_ID:
        raise ConfigError(
            "A prompt has an image, and requests to a vLLM server hold only text. Omit --rollout-server "
            "and --teacher-server."
        )


def parse_samples(client: VLLMClient, response: Any, count: int) -> list[ServerSample]:
    samples = []
    with client.report_malformed_response(COMPLETIONS_PATH):
        choices = {choice["index"]: choice for choice in response["choices"]}
        for choice in (choices[index] for index in range(count)):
            if (reason := choice["finish_reason"]) not in ("stop", "length"):
                raise client.build_error(
                    f"ended a completion with finish_reason={reason!r}. Check that no other job controls it, "
                    "and run the same command to resume."
                )
            token_ids = np.array(choice["token_ids"], np.int32)
            log_probs = np.array(choice["logprobs"]["token_logprobs"], np.float32)
            if not len(token_ids) or token_ids.shape != log_probs.shape or not np.isfinite(log_probs).all():
                raise ValueError(
                    f"{len(token_ids)} tokens have {np.isfinite(log_probs).sum()} finite log-probs"
                )
            samples.append(ServerSample(token_ids, log_probs, reason == "stop"))
    return samples


@dataclass
class VLLMBackend(GenerationBackend):
    """Several sessions may be open at once, on any threads.

    `publish_weights` makes the server hold the trainer's weights. It is None for a frozen model.
    """

    client: VLLMClient
    policy: ServedPolicy
    completion_builder: CompletionBuilder
    sampling_params: SamplingParams
    publish_weights: Callable[[int], ServedPolicy] | None = None
    closed_event: threading.Event = field(default_factory=threading.Event)

    def update_weights(self, policy_version: int) -> None:
        if self.publish_weights and policy_version != self.policy.version:
            self.policy = self.publish_weights(policy_version)

    def pin_policy(self) -> VLLMBackend:
        """Return a backend that keeps the current `policy`. Closing either closes both."""
        return replace(self, publish_weights=None)

    def close(self) -> None:
        """Make every open session raise at its next step."""
        self.closed_event.set()

    @contextmanager
    def open_session(self) -> Iterator[GenerationSession]:
        with self.client.open_connections() as submit_request:
            yield VLLMSession(self.pin_policy(), submit_request)


class VLLMSession:
    """Implements `GenerationSession`. The server's prefix cache keeps the KV cache across turns."""

    def __init__(self, backend: VLLMBackend, submit_request: SubmitFunction) -> None:
        self._backend, self._submit_request = backend, submit_request
        self._pending: dict[Future, tuple[int, GenerationRequest]] = {}
        self._finished: SimpleQueue[Future] = SimpleQueue()
        self._request_count = 0

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def submit(self, request: GenerationRequest) -> int:
        backend, params = self._backend, self._backend.sampling_params
        max_new_tokens = min(
            request.max_new_tokens or params.max_new_tokens,
            params.max_new_tokens,
            params.max_length - len(request.prompt_ids),
        )
        body = build_request_body(
            backend.policy,
            request.prompt_ids,
            request.seed,
            self._count_distinct_samples(request),
            replace(params, max_new_tokens=max_new_tokens, top_k=1 if request.is_greedy else params.top_k),
        )
        body["stop_token_ids"] = sorted(backend.completion_builder.stop_token_ids)
        body["skip_special_tokens"] = not backend.completion_builder.special_stop_strings
        future, request_id = self._submit_request(COMPLETIONS_PATH, body), self._request_count
        self._request_count += 1
        self._pending[future] = request_id, request
        future.add_done_callback(self._finished.put)
        return request_id

    def step(self) -> list[FinishedCompletion]:
        if self._backend.closed_event.is_set():
            raise RuntimeError("The backend is closed.")
        completions: list[FinishedCompletion] = []
        with suppress(Empty):
            while self._pending:
                future = self._finished.get(timeout=0 if completions else _POLL_INTERVAL_SECONDS)
                completions += self._build_completions(*self._pending.pop(future), future.result())
        return completions

    def _count_distinct_samples(self, request: GenerationRequest) -> int:
        """vLLM rejects n > 1 with greedy decoding."""
        return request.group_size if self._backend.sampling_params.temperature else 1

    def _build_completions(
        self, request_id: int, request: GenerationRequest, response: Any
    ) -> list[FinishedCompletion]:
        backend = self._backend
        completions = [
            # The server returns no distributions. A negated log-prob is an unbiased estimate of the entropy.
            backend.completion_builder.build(
                request.prompt_ids,
                token_ids,
                log_probs,
                -float(log_probs.mean()),
                is_stopped,
                backend.policy.version,
            )
            for token_ids, log_probs, is_stopped in parse_samples(
                backend.client, response, self._count_distinct_samples(request)
            )
        ]
        return [
            FinishedCompletion(request_id, index, completions[index % len(completions)])
            for index in range(request.group_size)
        ]
