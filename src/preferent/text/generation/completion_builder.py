"""Converts sampled token ids to a `SampledCompletion`, in the same way for every backend."""

from functools import partial

import numpy as np

from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.generation.backend import FinishReason, SampledCompletion, SamplingParams


class CompletionBuilder:
    def __init__(
        self, renderer: ChatRenderer, sampling_params: SamplingParams, stop_token_ids: set[int]
    ) -> None:
        self._renderer, self._stop_strings = renderer, sampling_params.stop
        self.stop_token_ids = stop_token_ids
        # The stop tokens that the model's config lists, and the chat template does not know.
        self._model_only_stop_ids = stop_token_ids - renderer.stop_ids
        added_tokens = renderer.tokenizer.added_tokens_decoder.values() if sampling_params.stop else ()
        special_tokens = [token.content for token in added_tokens if token.special]
        self.special_stop_strings = {
            stop for stop in sampling_params.stop if any(token in stop for token in special_tokens)
        }

    def build(
        self,
        prompt_ids: TokenIds,
        token_ids: TokenIds,
        log_probs: np.ndarray,
        entropy: float,
        is_stopped: bool,
        policy_version: int,
    ) -> SampledCompletion:
        # The renderer removes the terminators that it knows, some of which mark a tool call.
        parsed_ids = token_ids[:-1] if token_ids[-1] in self._model_only_stop_ids else token_ids
        stop_strings = self.find_stop_strings(token_ids) if self._stop_strings else []
        text, message = self._renderer.parse_completion(prompt_ids, parsed_ids, not is_stopped, stop_strings)
        finish_reason: FinishReason = "stop" if is_stopped else "length"
        return SampledCompletion(token_ids, log_probs, entropy, text, message, finish_reason, policy_version)

    def find_stop_strings(self, token_ids: TokenIds) -> list[str]:
        """A stop string matches a special token only if it contains the whole token."""
        detokenize = partial(self._renderer.tokenizer.backend_tokenizer.decode, token_ids.tolist())
        text = detokenize(skip_special_tokens=True)
        raw_text = detokenize(skip_special_tokens=False) if self.special_stop_strings else ""
        return [
            stop
            for stop in self._stop_strings
            if stop in (raw_text if stop in self.special_stop_strings else text)
        ]
