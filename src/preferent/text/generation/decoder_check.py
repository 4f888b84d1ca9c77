"""Selects the fastest decoder that reproduces the engine's forward pass on a small batch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.fast_path import verify_fast_path
from preferent.text.data.prefix_tree import pack_sequences
from preferent.text.generation.backend import GenerationRequest
from preferent.text.generation.decoder import Decoder, DecodingLimits
from preferent.text.generation.scheduler import PagedScheduler
from preferent.text.generation.sequence import build_sequences
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import SampledTokens
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.packed_attention import PackedAttention

_PROMPTS = np.array([11, 12, 13, 14], np.int32), np.array([11, 15], np.int32)
_FORCED_TOKEN_ID = 16
# The first step runs eagerly, and the last replays a graph and reads what the others cached.
_STEP_COUNT = 2


class RecordingSampler:
    """A `TokenSampler` that forces one token, and keeps the last step's logits in a static buffer."""

    def __init__(self) -> None:
        self.logits = torch.empty(0)

    def __call__(self, logits: Tensor, uniform_samples: Tensor) -> SampledTokens:
        if not len(self.logits):
            self.logits = torch.empty_like(logits[: len(_PROMPTS)], dtype=torch.float32)
        self.logits.copy_(logits[: len(_PROMPTS)])
        zeros = torch.zeros_like(uniform_samples[:, 0])
        return zeros.long() + _FORCED_TOKEN_ID, zeros, zeros


def select_decoder(engine: Engine, limits: DecodingLimits, can_fuse: bool) -> Decoder | None:
    """Return a decoder with its weights loaded, or None if every kind fails. Each failure is logged."""
    for is_fused in (True, False) if can_fuse else (False,):
        if decoder := _build_verified_decoder(engine, limits, is_fused):
            return decoder
    return None


def _build_verified_decoder(engine: Engine, limits: DecodingLimits, is_fused: bool) -> Decoder | None:
    decoder = None

    def run_decoder() -> Tensor:
        nonlocal decoder
        decoder, sampler = Decoder(engine, limits, is_fused), RecordingSampler()
        decoder.load_weights()
        scheduler = PagedScheduler(decoder, sampler, StopCondition(), cache_bytes=2**62)
        for request_id, prompt_ids in enumerate(_PROMPTS):
            scheduler.waiting += build_sequences(GenerationRequest(prompt_ids, [0]), request_id, _STEP_COUNT)
        while scheduler.has_pending:
            scheduler.step()
        decoder.graphs.clear()
        return sampler.logits.log_softmax(-1)

    name = "decoding with fused projections" if is_fused else "decoding over a paged KV cache"
    is_verified = verify_fast_path(
        name, run_decoder, partial(_compute_expected_log_probs, engine), engine.model.dtype
    )
    return decoder if is_verified else None


def _compute_expected_log_probs(engine: Engine) -> Tensor:
    """`compute_hidden_states` would assume the prefix that a judge has cached."""
    assert engine.lm_head
    sequences = [np.append(ids, [_FORCED_TOKEN_ID] * (_STEP_COUNT - 1)) for ids in _PROMPTS]
    batch = pack_sequences(
        sequences, group_ids=[engine.rope.get_canonical_length(len(ids)) for ids in sequences]
    )
    last_slots = engine.to_index_tensor(np.array([slots[-1] for slots in batch.sequence_slots]))
    hidden_states = engine.run_packed_batch(partial(PackedAttention, batch, engine.device), batch, last_slots)
    return engine.lm_head.compute_logits(hidden_states).log_softmax(-1)
