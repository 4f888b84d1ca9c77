"""Encodes images with a stock vision-language model, with no knowledge of its architecture.

The model's backbone runs on one image as usual, and stops when it calls its text decoder. The arguments of
that call hold the image's embeddings and positions. Images are encoded one at a time, so that an image's
embeddings do not depend on its batch, and a resumed run computes the same ones.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import batched
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from preferent.errors import ModelError
from preferent.text.data.image_tokens import TokenizedImage, get_tokenized_image
from preferent.text.modeling.image_cache import EncodedImage, get_image_cache
from preferent.text.modeling.packed_attention import use_attention_factory
from preferent.text.modeling.patching import override_forwards

_DECODER_TENSOR_NAMES = {
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "cache_position",
    "per_layer_inputs",
    "visual_pos_masks",
}
_PREPROCESSING_THREAD_COUNT = 8


class _DecoderCall(BaseException):
    """Ends the backbone's forward pass. Its argument is the decoder's keyword arguments."""


class ImageEncoder:
    """`backbone` contains the frozen vision tower and `decoder`."""

    def __init__(self, backbone: Any, decoder: nn.Module) -> None:
        self._backbone, self._decoder = backbone, decoder
        self._forward: Callable[..., Any] = backbone.forward

    def encode(self, virtual_ids: Iterable[int]) -> dict[int, EncodedImage]:
        """Return each image's encoding. Only those that no model with this tower has cached are computed."""
        cache, dtype = get_image_cache(), self._backbone.get_input_embeddings().weight.dtype
        keys = {virtual_id: (self._tower_checksum, dtype, virtual_id) for virtual_id in virtual_ids}
        encodings = {virtual_id: cached for virtual_id, key in keys.items() if (cached := cache.get(key))}
        missing_ids = [virtual_id for virtual_id in keys if virtual_id not in encodings]
        for batch_ids in batched(missing_ids, _PREPROCESSING_THREAD_COUNT, strict=False):
            images = list(map(get_tokenized_image, batch_ids))
            # On a CPU, threads would only compete with the tower.
            with ThreadPoolExecutor() as executor:
                map_images = map if self._backbone.device.type == "cpu" else executor.map
                all_inputs = map_images(lambda image: image.tokenizer.build_model_inputs(image.file), images)
                for virtual_id, image, inputs in zip(batch_ids, images, all_inputs, strict=True):
                    encodings[virtual_id] = self._encode_image(image, inputs, dtype)
                    cache.put(keys[virtual_id], encodings[virtual_id])
        return encodings

    @cached_property
    def _tower_checksum(self) -> int:
        """Equal for a policy, its reference and its export, which have the same frozen tower."""
        decoder_parameters = set(self._decoder.parameters())
        sums = [
            (parameter.dtype, parameter.detach().sum(dtype=torch.float32).item())
            for parameter in self._backbone.parameters()
            if parameter not in decoder_parameters
        ]
        return hash((type(self._backbone), self._backbone.device.type, *sums))

    @torch.no_grad()
    def _encode_image(
        self, image: TokenizedImage, inputs: dict[str, Any], dtype: torch.dtype
    ) -> EncodedImage:
        device = self._backbone.device
        inputs = {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }
        is_soft_token = inputs["input_ids"][0] == image.tokenizer.soft_token_id
        # With full fine-tuning in bf16, the frozen tower keeps the fp32 weights that are exported.
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            arguments = self._capture_decoder_arguments(inputs)
        self._validate_arguments(arguments, inputs, is_soft_token)
        embeddings = [
            arguments["inputs_embeds"][0, is_soft_token],
            *(arguments.get("deepstack_visual_embeds") or ()),
        ]
        soft_indices = is_soft_token.nonzero()[:, 0].tolist()
        span = slice(soft_indices[0], soft_indices[-1] + 2)
        indices = torch.arange(len(is_soft_token))[span]
        positions: Any = arguments.get("position_ids")
        has_mrope = positions is not None and positions.ndim == 3
        shifts = positions[-3:, 0, span].cpu() - indices if has_mrope else indices.new_zeros(0, len(indices))
        return EncodedImage(torch.stack(embeddings).to("cpu", dtype), shifts)

    def _capture_decoder_arguments(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        def stop_forward(*_: Any, **arguments: Any) -> NoReturn:
            raise _DecoderCall(arguments)

        try:
            # The masks of this pass are discarded, so they must not reach the caller's attention factory.
            with override_forwards({self._decoder: stop_forward}), use_attention_factory(lambda mask: mask):  # type: ignore[arg-type, return-value]
                self._forward(**inputs, use_cache=False)
        except _DecoderCall as call:
            return call.args[0]
        except ValueError as error:
            raise ModelError(
                f"{type(self._backbone).__name__} rejects its processor's output: {error}. Check "
                "--processor-kwargs and the model's processor files."
            ) from error
        return {}

    def _validate_arguments(
        self, arguments: dict[str, Any], inputs: dict[str, Tensor], is_soft_token: Tensor
    ) -> None:
        tensor_names = {name for name, value in arguments.items() if isinstance(value, Tensor)}
        if "inputs_embeds" not in tensor_names:
            cause = "its decoder receives no inputs_embeds"
        elif unknown_names := tensor_names - _DECODER_TENSOR_NAMES - inputs.keys():
            cause = f"its decoder also receives {', '.join(sorted(unknown_names))}"
        elif "token_type_ids" in inputs and not inputs["token_type_ids"][0].bool().equal(is_soft_token):
            cause = "its token_type_ids do not mark the image"
        else:
            return
        raise ModelError(
            f"Images are not supported for {type(self._backbone).__name__}: {cause}. Use a model that "
            "embeds images as tokens, such as SmolVLM, Gemma or Qwen."
        )
