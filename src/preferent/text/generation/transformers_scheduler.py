"""The fallback for architectures that the engine cannot pack: `model.generate`, one request at a time."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from preferent.kernels.host_transfer import copy_to_device
from preferent.runs.pretrained import suppress_library_logging
from preferent.text.generation.sequence import SequenceState
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import TokenSampler
from preferent.text.modeling.engine import Engine

_MAX_BATCH_SIZE = 128


class TransformersScheduler:
    """Implements `Scheduler`. transformers supplies the cache and the logits, and `sampler` the tokens."""

    def __init__(self, engine: Engine, sampler: TokenSampler, stop: StopCondition) -> None:
        self.waiting: deque[SequenceState] = deque()
        self._engine, self._sampler, self._stop = engine, sampler, stop

    @property
    def has_pending(self) -> bool:
        return bool(self.waiting)

    def step(self) -> list[SequenceState]:
        if not self.waiting:
            return []
        batch = [self.waiting.popleft()]
        batch_key = batch[0].request_id, batch[0].length
        while len(batch) < _MAX_BATCH_SIZE and self.waiting:
            if (self.waiting[0].request_id, self.waiting[0].length) != batch_key:
                break
            batch.append(self.waiting.popleft())
        self._generate_batch(batch)
        # These reached a LongRoPE threshold.
        self.waiting.extendleft(sequence for sequence in reversed(batch) if not sequence.is_finished)
        return [sequence for sequence in batch if sequence.is_finished]

    def _generate_batch(self, batch: list[SequenceState]) -> None:
        engine = self._engine

        def force_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Return one-hot logits, so that greedy search selects the sampled tokens."""
            rows = [row for row, sequence in enumerate(batch) if not sequence.is_finished]
            uniform_samples = np.concatenate([batch[row].get_uniform_samples(1) for row in rows])
            outputs = self._sampler(logits[rows], copy_to_device(uniform_samples, logits.device))
            for row, token_id, log_prob, entropy in zip(rows, *map(Tensor.tolist, outputs), strict=True):
                batch[row].append_tokens([token_id], [log_prob], [entropy], self._stop)
            forced_logits = torch.zeros_like(logits)
            forced_logits[rows, outputs[0]] = 1
            return forced_logits

        def get_finished_mask(input_ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return copy_to_device([sequence.is_finished for sequence in batch], input_ids.device)

        contexts = [sequence.build_context_ids() for sequence in batch]
        input_ids = engine.to_index_tensor(np.stack(contexts))
        step_count = batch[0].count_remaining_steps(engine.rope.get_next_threshold(batch[0].length))
        original_config, engine.model.generation_config = engine.model.generation_config, GenerationConfig()
        was_packed = engine.is_packed
        try:
            engine.set_packing(False)
            with suppress_library_logging(), engine.images.attach_padded(contexts):
                engine.model.generate(
                    input_ids,
                    attention_mask=torch.ones_like(input_ids),
                    max_new_tokens=step_count,
                    logits_processor=[force_tokens],
                    stopping_criteria=[get_finished_mask],
                    synced_gpus=False,  # `FSDPModel` synchronizes the ranks' forward passes.
                )
        finally:
            engine.model.generation_config = original_config
            engine.set_packing(was_packed)
