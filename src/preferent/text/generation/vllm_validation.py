"""Checks that a vLLM server has the expected tokenizer, context length, weights and kind of log-probs."""

from typing import Any

import numpy as np
import torch

from preferent.distributed.runtime import Runtime
from preferent.text.data.prefix_tree import TokenIds, build_sequence
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.vllm_backend import (
    COMPLETIONS_PATH,
    ServedPolicy,
    ServerSample,
    build_request_body,
    parse_samples,
)
from preferent.text.generation.vllm_client import ModelCard, VLLMClient
from preferent.text.modeling.engine import Engine

_PROBE_TEXT = "The next day,"
_PROBE_COUNT, _PROBE_LENGTH = 8, 24
# Rounding errors scale with the spread of the log-probs, so tolerances are fractions of their deviation.
_RELATIVE_TOLERANCE, _QUANTIZED_RELATIVE_TOLERANCE = 0.05, 0.2
_ABSOLUTE_TOLERANCE = 1e-3


def validate_tokenizer(client: VLLMClient, model_name: str, tokenizer: Any) -> None:
    """Raise unless each id of `tokenizer` is the same token on the server."""
    token_ids = sorted(tokenizer.get_vocab().values())
    response = client.request("/detokenize", {"model": model_name, "tokens": token_ids})
    with client.report_malformed_response("/detokenize"):
        # Releases of transformers differ in the white space between tokens.
        actual = "".join(response["prompt"].split())
    if actual != "".join(tokenizer.decode(token_ids).split()):
        raise client.build_error(
            f"has another tokenizer than --model: its model {model_name} decodes the {len(token_ids):,} "
            "token ids differently. Serve a model with the same tokenizer, with --tokenizer-mode hf."
        )


def validate_context_length(client: VLLMClient, card: ModelCard, required_length: int) -> None:
    if card.max_length and card.max_length < required_length:
        raise client.build_error(
            f"takes {card.max_length:,} tokens, and this command may need {required_length:,}. Raise its "
            "--max-model-len, or lower --max-length."
        )


def validate_log_prob_mode(client: VLLMClient, policy: ServedPolicy, tokenizer: Any) -> None:
    """Raise if the server's log-probs ignore the sampling parameters. After top_k=1 they must be 0."""
    _, samples = _sample_probe(client, policy, tokenizer, 1, SamplingParams(_PROBE_LENGTH, top_k=1))
    if np.median(samples[0].log_probs) < -_ABSOLUTE_TOLERANCE:
        raise client.build_error(
            "returns log-probs without the temperature, so the importance weights would be wrong. Start it "
            "with --logprobs-mode processed_logprobs, or use --temperature 1."
        )


@torch.no_grad()
def validate_weights(
    client: VLLMClient, policy: ServedPolicy, engine: Engine, tokenizer: Any, runtime: Runtime, hint: str
) -> None:
    """Raise unless `engine` reproduces the log-probs of the server's samples. Every rank must call it."""
    with runtime.distributed.broadcast_errors():
        prompt_ids, samples = _sample_probe(
            client, policy, tokenizer, _PROBE_COUNT, SamplingParams(_PROBE_LENGTH)
        )
        if (
            max(sample.token_ids.max() for sample in samples)
            >= engine.model.config.get_text_config().vocab_size
        ):
            raise client.build_error(f"holds other weights than --model: its vocabulary is larger. {hint}")
    sequences = [build_sequence(prompt_ids, sample.token_ids) for sample in samples]
    expected = engine.compute_token_log_probs(sequences).cpu().numpy()
    runtime.join_pending_passes()
    mean_abs_error = np.abs(expected - np.concatenate([sample.log_probs for sample in samples])).mean()
    is_quantized = hasattr(engine.model, "hf_quantizer")
    relative_tolerance = _QUANTIZED_RELATIVE_TOLERANCE if is_quantized else _RELATIVE_TOLERANCE
    tolerance = relative_tolerance * expected.std() + _ABSOLUTE_TOLERANCE
    with runtime.distributed.broadcast_errors():
        if not mean_abs_error <= tolerance:
            raise client.build_error(
                f"holds other weights than --model: their log-probs differ by {mean_abs_error:.3g} per token "
                f"(tolerance={tolerance:.3g}, served model={policy.model_name}). {hint}"
            )


def _sample_probe(
    client: VLLMClient, policy: ServedPolicy, tokenizer: Any, count: int, params: SamplingParams
) -> tuple[TokenIds, list[ServerSample]]:
    prompt_ids = np.array(tokenizer.encode(_PROBE_TEXT), np.int32)
    body = build_request_body(policy, prompt_ids, [policy.version], count, params) | {"ignore_eos": True}
    return prompt_ids, parse_samples(client, client.request(COMPLETIONS_PATH, body), count)
