"""The generation backend that runs in this process, on the same model that is being trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

import numpy as np
import torch

from preferent.distributed.memory import get_available_bytes
from preferent.distributed.runtime import gather_parameters, is_sharded
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation.backend import (
    FinishedCompletion,
    GenerationBackend,
    GenerationRequest,
    GenerationSession,
    SamplingParams,
)
from preferent.text.generation.completion_builder import CompletionBuilder
from preferent.text.generation.decoder import Decoder, DecodingLimits
from preferent.text.generation.decoder_check import select_decoder
from preferent.text.generation.scheduler import PagedScheduler, Scheduler
from preferent.text.generation.sequence import SequenceState, build_sequences
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import TokenSampler, sample_tokens
from preferent.text.generation.transformers_scheduler import TransformersScheduler
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.loading import get_stop_ids


class NativeGenerationBackend(GenerationBackend):
    """Keep one for all sessions on a model, since the first one checks the decoder and captures graphs."""

    def __init__(self, engine: Engine, renderer: ChatRenderer, sampling_params: SamplingParams) -> None:
        self.engine, self.renderer, self.sampling_params = engine, renderer, sampling_params
        self.stop_token_ids = get_stop_ids(engine.model, renderer)
        self.limits = DecodingLimits.for_device(engine.device)
        self.decoder: Decoder | None = None  # Stays None if the model must decode through `model.generate`.
        self._checked_settings: tuple[torch.device, torch.dtype] | None = None
        self._sampler: TokenSampler = partial(sample_tokens, sampling_params)
        self._policy_version = 0
        self._is_session_open = False

    def update_weights(self, policy_version: int) -> None:
        """Each session reads the trainer's weights when it opens, so there is nothing to copy."""
        self._policy_version = policy_version

    @contextmanager
    def open_session(self) -> Iterator[GenerationSession]:
        if self._is_session_open:
            raise RuntimeError("The generation backend already has an open session. Close that one first.")
        builder = CompletionBuilder(self.renderer, self.sampling_params, self.stop_token_ids)
        stop = StopCondition(self.stop_token_ids, self.sampling_params.stop, builder.find_stop_strings)
        max_length = min(self.renderer.context_length, self.sampling_params.max_length)
        self._is_session_open = True
        try:
            with gather_parameters(self.engine.model), self._open_scheduler(stop) as scheduler:
                yield NativeSession(
                    scheduler, builder, self.sampling_params.max_new_tokens, max_length, self._policy_version
                )
        finally:
            self._is_session_open = False

    @torch.inference_mode()
    def _get_decoder(self) -> Decoder | None:
        """An optimizer changes the model's dtype when it starts and when it ends."""
        model = self.engine.model
        if self._checked_settings != (model.device, model.dtype):
            self.decoder = select_decoder(self.engine, self.limits, can_fuse=not is_sharded(model))
            self._checked_settings = model.device, model.dtype
        return self.decoder

    @contextmanager
    def _open_scheduler(self, stop: StopCondition) -> Iterator[Scheduler]:
        decoder = self._get_decoder() if self.engine.is_packed else None
        if decoder is None:
            yield TransformersScheduler(self.engine, self._sampler, stop)
            return
        try:
            with torch.inference_mode():
                decoder.load_weights()
                cache_bytes = int(self.limits.cache_memory_fraction * get_available_bytes(self.engine.device))
                scheduler = PagedScheduler(decoder, self._sampler, stop, cache_bytes)
            yield scheduler
        finally:
            with torch.inference_mode():
                decoder.release_memory()


class NativeSession:
    """Implements `GenerationSession`. `max_length` limits a prompt and its completion together."""

    def __init__(
        self,
        scheduler: Scheduler,
        builder: CompletionBuilder,
        max_new_tokens: int,
        max_length: int,
        policy_version: int,
    ) -> None:
        self.scheduler, self._builder, self._policy_version = scheduler, builder, policy_version
        self._max_new_tokens, self._max_length = max_new_tokens, max_length
        self._request_ids = count()

    @property
    def has_pending(self) -> bool:
        return self.scheduler.has_pending

    def submit(self, request: GenerationRequest) -> int:
        prompt_length = len(request.prompt_ids)
        requested_limit = self._max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        token_limit = min(requested_limit, self._max_new_tokens, self._max_length - prompt_length)
        if not prompt_length or token_limit < 1:
            raise ValueError(
                "A request needs a prompt and at least one new token, but has "
                f"prompt_length={prompt_length}, max_new_tokens={requested_limit} and "
                f"max_length={self._max_length}."
            )
        request_id = next(self._request_ids)
        self.scheduler.waiting += build_sequences(request, request_id, token_limit)
        return request_id

    def step(self) -> list[FinishedCompletion]:
        with torch.inference_mode():
            sequences = self.scheduler.step()
        return list(map(self._build_completion, sequences))

    def _build_completion(self, sequence: SequenceState) -> FinishedCompletion:
        completion = self._builder.build(
            sequence.request.prompt_ids,
            np.array(sequence.token_ids, np.int32),
            np.array(sequence.log_probs, np.float32),
            float(np.array(sequence.entropies, np.float32).mean()),
            sequence.is_stopped,
            self._policy_version,
        )
        return FinishedCompletion(sequence.request_id, sequence.member_index, completion)
