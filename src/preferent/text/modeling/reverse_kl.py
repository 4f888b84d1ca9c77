"""The KL divergence between two models' next-token distributions, with the logits of few tokens at a time."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from preferent.kernels.chunked_log_probs import LogitTransform
from preferent.objectives.kl import compute_exact_kl
from preferent.text.data.prefix_tree import TokenSequence
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.lm_head import LMHead

_CPU_CHUNK_LOGITS, _ACCELERATOR_CHUNK_LOGITS = 2**23, 2**25
# For the rows that the teacher lacks: models with one tokenizer may pad their embeddings differently.
_MISSING_TOKEN_LOG_PROB = -30.0


def compute_scored_hidden_states(engine: Engine, sequences: Sequence[TokenSequence]) -> Tensor:
    """Return the hidden state that predicts each sampled token, (num_scored_tokens, hidden_size)."""
    sequences = list(engine.rope.split_at_thresholds(sequences))
    hidden_states, row_indices = engine.compute_hidden_states(
        [sequence.ids[: sequence.loss_stop - 1] for sequence in sequences],
        [np.flatnonzero(sequence.scored) - 1 for sequence in sequences],
    )
    return hidden_states.index_select(0, row_indices)


def compute_reverse_kl(
    student_head: LMHead,
    student_states: Tensor,
    teacher_head: LMHead,
    teacher_states: Tensor,
    targets: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Return KL(student || teacher) at each position, and the student's log-prob of each of `targets`.

    The states are (num_tokens, hidden_size), and the other tensors (num_tokens,). The backward pass
    recomputes each chunk's logits.
    """

    def compute_log_probs(head: LMHead, states: Tensor) -> Tensor:
        transform = LogitTransform(head.scale, head.softcap, temperature)
        return transform.apply(head.projection(states)).log_softmax(-1)

    def compute_chunk(
        student_states: Tensor, teacher_states: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_probs = compute_log_probs(student_head, student_states)
        teacher_log_probs = compute_log_probs(teacher_head, teacher_states)
        if padding := log_probs.shape[1] - teacher_log_probs.shape[1]:
            teacher_log_probs = F.pad(teacher_log_probs, (0, padding), value=_MISSING_TOKEN_LOG_PROB)
        return compute_exact_kl(log_probs, teacher_log_probs), log_probs.gather(1, targets[:, None])[:, 0]

    with torch.no_grad():  # An adapted projection may not expose its size.
        vocab_size = student_head.projection(student_states[:0]).shape[1]
    logit_count = _CPU_CHUNK_LOGITS if student_states.is_cpu else _ACCELERATOR_CHUNK_LOGITS
    row_count = max(logit_count // vocab_size, 1)
    chunks = zip(
        *(tensor.split(row_count) for tensor in (student_states, teacher_states, targets)), strict=True
    )
    outputs = [
        checkpoint(compute_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
    ]
    kl_chunks, log_prob_chunks = zip(*outputs, strict=True)
    return torch.cat(kl_chunks), torch.cat(log_prob_chunks)
