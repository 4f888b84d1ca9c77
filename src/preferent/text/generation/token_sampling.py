"""Greedy, top-k and nucleus sampling of the next token, from uniform samples that the caller supplies.

Resumed runs depend on how uniform samples map to tokens, so that mapping must not change.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device, verify_fast_path
from preferent.text.generation.backend import SamplingParams

# In place of a uniform sample, this selects the most likely token of its row.
GREEDY_SAMPLE = -1.0
_BLOCK_SIZE = 256
# A CUDA graph keeps its temporaries while the model trains, and a sort takes about 40 bytes per logit.
_MAX_CHUNK_LOGITS = 2**23

# Token ids, their log-probs, and the entropies of their distributions, each (batch_size,).
SampledTokens = tuple[Tensor, Tensor, Tensor]
# Takes logits (batch_size, vocab_size), and uniform samples (batch_size, 2) in [0, 1).
TokenSampler = Callable[[Tensor, Tensor], SampledTokens]


def sample_tokens(params: SamplingParams, logits: Tensor, uniform_samples: Tensor) -> SampledTokens:
    """With `params` bound, this is a `TokenSampler`. It never waits for an accelerator."""
    is_truncated = params.temperature > 0 and (params.top_k > 0 or params.top_p < 1)
    if (
        not is_truncated
        and is_on_triton_device(logits)
        and _verify_kernel(logits.shape[1], logits.device, logits.dtype, params.temperature == 0)
    ):
        return _sample_with_kernel(params, logits, uniform_samples)
    row_count = max(_MAX_CHUNK_LOGITS // logits.shape[1], 1)
    chunks = zip(logits.split(row_count), uniform_samples.split(row_count), strict=True)
    outputs = [_sample_with_torch(params, *chunk) for chunk in chunks]
    tokens, log_probs, entropies = map(torch.cat, zip(*outputs, strict=True))
    return tokens, log_probs, entropies


def _sample_with_kernel(params: SamplingParams, logits: Tensor, uniform_samples: Tensor) -> SampledTokens:
    from preferent.kernels.triton_kernels.token_sampling import launch_token_sampling

    return launch_token_sampling(logits, uniform_samples, params.temperature, _BLOCK_SIZE)


def _sample_with_torch(params: SamplingParams, logits: Tensor, uniform_samples: Tensor) -> SampledTokens:
    logits = logits.float()
    if params.temperature not in (0, 1):
        logits = logits / params.temperature
    log_probs = logits.log_softmax(-1)
    probabilities = log_probs.exp()
    tokens = select_tokens(probabilities, params, uniform_samples)
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0], -probabilities.mul_(log_probs).nansum(-1)


@cache
def _verify_kernel(vocab_size: int, device: torch.device, dtype: torch.dtype, is_greedy: bool) -> bool:
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(4, vocab_size, generator=generator, device="cpu")
    uniform_samples = torch.rand(4, 2, generator=generator, device="cpu")
    uniform_samples[0] = GREEDY_SAMPLE
    params = SamplingParams(temperature=0 if is_greedy else 0.7)
    arguments = params, logits.to(device, dtype), uniform_samples.to(device)
    return verify_fast_path(
        "the sampling kernel",
        lambda: _sample_with_kernel(*arguments),
        lambda: _sample_with_torch(*arguments),
        torch.float32,
    )


def select_tokens(probabilities: Tensor, params: SamplingParams, uniform_samples: Tensor) -> Tensor:
    """Return a token id for each row of `probabilities`, to which the temperature is already applied."""
    if params.temperature == 0:
        return probabilities.argmax(-1)
    tokens = _sample_truncated(probabilities, params, uniform_samples.clamp(min=0))
    is_greedy = uniform_samples[:, 0] == GREEDY_SAMPLE
    if probabilities.is_cpu and not is_greedy.any():
        return tokens
    return probabilities.argmax(-1).where(is_greedy, tokens)


def _sample_truncated(probabilities: Tensor, params: SamplingParams, uniform_samples: Tensor) -> Tensor:
    if not params.top_k and params.top_p == 1:
        return _sample_categorical(probabilities, uniform_samples)
    top_probs, top_ids = _sort_candidates(probabilities, params)
    if params.top_p < 1:
        total_mass = top_probs.sum(-1, keepdim=True) if params.top_k else 1
        nucleus_mask = top_probs.cumsum(-1) - top_probs < params.top_p * total_mass
        top_probs = top_probs * nucleus_mask
    return top_ids.gather(1, _sample_categorical(top_probs, uniform_samples)[:, None])[:, 0]


def _sort_candidates(probabilities: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Return the top `params.top_k` probabilities and ids in descending order, or at least the nucleus."""
    vocab_size = probabilities.shape[1]
    if not params.top_k and not probabilities.is_cpu:
        return probabilities.sort(descending=True)  # Reading the size of the nucleus would synchronize.
    top_probs, top_ids = probabilities.topk(min(params.top_k or _BLOCK_SIZE, vocab_size))
    # On a CPU, sorting the whole vocabulary is slow, and the nucleus is nearly always small.
    while not params.top_k and top_probs.shape[1] < vocab_size and top_probs.sum(-1).min() < params.top_p:
        top_probs, top_ids = probabilities.topk(min(top_probs.shape[1] * 8, vocab_size))
    return top_probs, top_ids


def _sample_categorical(weights: Tensor, uniform_samples: Tensor) -> Tensor:
    """Sample a block and then an index in it, which replaces one long cumulative sum by two short ones."""
    if padding := -weights.shape[1] % _BLOCK_SIZE:
        weights = F.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK_SIZE))  # (batch_size, num_blocks, _BLOCK_SIZE)
    block_indices = _invert_cdf(blocks.sum(-1), uniform_samples[:, 0])
    selected_blocks = blocks[torch.arange(len(blocks), device=blocks.device), block_indices]
    return block_indices * _BLOCK_SIZE + _invert_cdf(selected_blocks, uniform_samples[:, 1])


def _invert_cdf(weights: Tensor, uniform_samples: Tensor) -> Tensor:
    """Inverse transform sampling from unnormalized `weights`. An index of weight 0 is never returned."""
    cumulative_weights = weights.cumsum(-1)
    thresholds = (1 - uniform_samples[:, None]) * cumulative_weights[:, -1:]
    return (cumulative_weights < thresholds).sum(-1)
