"""The teacher of `distill`: a frozen model in this process, or a model on a vLLM server."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from preferent.common.signals import interruptible
from preferent.distributed.runtime import Runtime
from preferent.errors import ModelError
from preferent.kernels.host_transfer import copy_to_device
from preferent.text.config import DistillConfig
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.image_tokens import FIRST_IMAGE_ID
from preferent.text.data.prefix_tree import TokenSequence
from preferent.text.generation import vllm_validation
from preferent.text.generation.vllm_backend import COMPLETIONS_PATH, require_text_tokens
from preferent.text.generation.vllm_client import wait_for_result
from preferent.text.model_source import ModelSource
from preferent.text.modeling.lm_head import LMHead
from preferent.text.modeling.reverse_kl import compute_scored_hidden_states
from preferent.text.modeling.trainable_model import load_engine
from preferent.text.rollout.rollout_server import build_vllm_client


class Teacher(Protocol):
    """With an `lm_head`, the outputs are hidden states. Otherwise they are the sampled tokens' log-probs."""

    lm_head: LMHead | None

    def compute_outputs(self, batches: Sequence[Sequence[TokenSequence]]) -> list[Tensor]:
        """Return a tensor (num_scored_tokens, ...) for each batch. It runs no collective."""


def validate_local_teacher(source: ModelSource, tokenizer: Any, required_length: int) -> None:
    """Raise unless the teacher has the ids of the student's `tokenizer`, and a sufficient context length."""
    source.require_language_model("distill --teacher")
    teacher_vocabulary = source.get_tokenizer().get_vocab()
    mismatches = [
        (token_id, token)
        for token, token_id in tokenizer.get_vocab().items()
        if teacher_vocabulary.get(token) != token_id
    ]
    if mismatches:
        token_id, token = min(mismatches)
        raise ModelError(
            f"--teacher {source.display_name} has another tokenizer than --model: {len(mismatches):,} tokens "
            f"differ, such as {token!r} (id {token_id} in the student). Use a teacher of the same family, or "
            "run `sft` on the output of `sample` with this one."
        )
    if (context_length := ChatRenderer(source).context_length) < required_length:
        raise ModelError(
            f"--teacher {source.display_name} takes {context_length:,} tokens, and this run may need "
            f"{required_length:,}. Pass --max-length {context_length}."
        )


class LocalTeacher:
    """Implements `Teacher`. Each rank holds a whole copy."""

    def __init__(self, source: ModelSource, runtime: Runtime, temperature: float) -> None:
        self._source, self._temperature = source, temperature
        self._engine = engine = load_engine(source, runtime, runtime.device_config.dtype)
        engine.matches_decoding = True
        self.lm_head = engine.lm_head if engine.has_exact_head else None
        self._last_token_id = engine.model.config.get_text_config().vocab_size - 1

    @torch.no_grad()
    def compute_outputs(self, batches: Sequence[Sequence[TokenSequence]]) -> list[Tensor]:
        outputs = []
        for batch in batches:
            sequences = list(map(self._limit_token_ids, batch))
            if self.lm_head:
                outputs.append(compute_scored_hidden_states(self._engine, sequences))
            else:
                outputs.append(self._engine.compute_token_log_probs(sequences, self._temperature))
        return outputs

    def _limit_token_ids(self, sequence: TokenSequence) -> TokenSequence:
        """The student may sample a padding row of its embeddings that the teacher does not have."""
        is_image = sequence.ids >= FIRST_IMAGE_ID
        if is_image.any() and not self._source.is_multimodal:
            raise ModelError(
                f"A prompt has an image, and --teacher {self._source.display_name} reads only text."
            )
        return sequence._replace(
            ids=np.where(is_image, sequence.ids, sequence.ids.clip(max=self._last_token_id))
        )


class ServerTeacher:
    """Implements `Teacher`. Every rank must construct it."""

    lm_head: LMHead | None = None

    def __init__(self, config: DistillConfig, tokenizer: Any, required_length: int, runtime: Runtime) -> None:
        assert config.teacher_server
        self._model_name, self._device = str(config.teacher), runtime.device_config.device
        self._client = client = build_vllm_client(config, config.teacher_server, "--teacher-server")
        with runtime.distributed.broadcast_errors():
            cards = {card.name: card for card in client.list_models()}
            if self._model_name not in cards:
                raise client.build_error(
                    f"has no model named {self._model_name}. Give --teacher one of: {', '.join(cards)}."
                )
            vllm_validation.validate_tokenizer(client, self._model_name, tokenizer)
            # Each request also generates one token.
            vllm_validation.validate_context_length(client, cards[self._model_name], required_length + 1)

    def compute_outputs(self, batches: Sequence[Sequence[TokenSequence]]) -> list[Tensor]:
        with (
            interruptible("a request to --teacher-server"),
            self._client.open_connections() as submit_request,
        ):
            futures = deque(
                submit_request(COMPLETIONS_PATH, self._build_request_body(sequence))
                for batch in batches
                for sequence in batch
            )
            outputs = []
            for batch in batches:
                # Each response is freed once it is parsed.
                log_probs = [
                    self._parse_log_probs(sequence, wait_for_result(futures.popleft())) for sequence in batch
                ]
                outputs.append(copy_to_device(np.concatenate(log_probs), self._device))
        return outputs

    def _build_request_body(self, sequence: TokenSequence) -> dict[str, Any]:
        require_text_tokens(sequence.ids)
        return {
            "model": self._model_name,
            "prompt": sequence.ids.tolist(),
            "max_tokens": 1,
            "prompt_logprobs": 0,
        }

    def _parse_log_probs(self, sequence: TokenSequence, response: Any) -> np.ndarray:
        with self._client.report_malformed_response(COMPLETIONS_PATH):
            entries = response["choices"][0]["prompt_logprobs"]
            log_probs = np.array(
                [
                    entries[index][str(sequence.ids[index])]["logprob"]
                    for index in np.flatnonzero(sequence.scored)
                ],
                np.float32,
            )
        if not (log_probs <= 0).all():
            raise self._client.build_error("returns logits or NaN, not log-probs. Check its --logprobs-mode.")
        return log_probs
