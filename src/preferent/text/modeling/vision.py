"""Replaces the virtual ids of images with their embeddings, in packed and padded forward passes.

The backbone runs as it does on text, and the embeddings are inserted where it calls its decoder. So the tower
runs once for each image, and a completion may contain the image token without breaking the pass.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.block_attention import MaskFunction
from preferent.text.data.image_tokens import FIRST_IMAGE_ID, has_images, iterate_images
from preferent.text.data.prefix_tree import PackedBatch, TokenIds
from preferent.text.modeling.image_cache import EncodedImage
from preferent.text.modeling.image_encoder import ImageEncoder
from preferent.text.modeling.packed_attention import transform_masks
from preferent.text.modeling.patching import override_forwards

_TOKEN_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids")


class ImageInjector:
    """Each `attach` method returns a context for one call of `backbone`, and does nothing without images."""

    def __init__(self, model: Any, backbone: Any) -> None:
        self._model, self._backbone = model, backbone

    @cached_property
    def _encoder(self) -> ImageEncoder:
        return ImageEncoder(self._backbone, self._model.get_decoder())

    def attach_packed(self, batch: PackedBatch, cached_length: int = 0) -> AbstractContextManager[None]:
        """For a pass over the slots of `batch` after the first `cached_length`."""
        if batch.ids.max(initial=0) < FIRST_IMAGE_ID:
            return nullcontext()
        sequences = [batch.ids[slots].astype(np.int32) for slots in batch.sequence_slots]
        return self.attach(sequences, [slots - cached_length for slots in batch.sequence_slots], True)

    def attach_padded(self, sequences: Sequence[TokenIds]) -> AbstractContextManager[None]:
        """For a pass over right-padded rows, or for `generate` on rows of equal length."""
        padded_length = max(map(len, sequences))
        slots = [row * padded_length + np.arange(len(ids)) for row, ids in enumerate(sequences)]
        return self.attach(sequences, slots, is_packed=False)

    @contextmanager
    def attach(
        self, sequences: Sequence[TokenIds], sequence_slots: Sequence[np.ndarray], is_packed: bool
    ) -> Iterator[None]:
        """`sequence_slots` has each token's index in the flattened `input_ids`, negative if it is cached."""
        if not any(map(has_images, sequences)):
            yield
            return
        image_pass = _ImagePass(self._encoder, sequences, sequence_slots, is_packed)
        backbone, decoder = self._backbone, self._model.get_decoder()
        forwards = {
            backbone: partial(image_pass.run_backbone, backbone, backbone.forward),
            decoder: partial(image_pass.run_decoder, decoder.forward),
        }
        with override_forwards(forwards):
            yield

    def get_position_offset(self, prompt_ids: TokenIds) -> int:
        """Return what M-RoPE adds to the index of each token after `prompt_ids`. It is 0 for other models."""
        if not has_images(prompt_ids):
            return 0
        virtual_ids = [virtual_id for virtual_id, _ in iterate_images(prompt_ids)]
        encodings = self._encoder.encode(virtual_ids)
        return sum(_get_final_shift(encodings[virtual_id]) for virtual_id in virtual_ids)


class _ImagePass:
    """The images of one forward pass. Later passes in the same context decode one token for each sequence."""

    def __init__(
        self,
        encoder: ImageEncoder,
        sequences: Sequence[TokenIds],
        sequence_slots: Sequence[np.ndarray],
        is_packed: bool,
    ) -> None:
        self._encoder, self._is_packed = encoder, is_packed
        self._sequence_slots = sequence_slots
        self._images_by_sequence = [list(iterate_images(ids)) for ids in sequences]
        self._encodings: dict[int, EncodedImage] = {}
        self._is_prefilled = False

    def run_backbone(self, backbone: Any, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        if self._is_prefilled:
            return forward(*args, **inputs)
        # Encoding waits for this call, since FSDP gathers the tower's weights just before it.
        self._encodings = self._encoder.encode(
            virtual_id for images in self._images_by_sequence for virtual_id, _ in images
        )
        input_ids = args[0] if args else inputs.pop("input_ids")
        is_soft_token = input_ids >= FIRST_IMAGE_ID
        inputs["input_ids"] = input_ids.masked_fill(is_soft_token, backbone.config.image_token_id)
        parameter_names = inspect.signature(type(backbone).forward).parameters
        type_name = next((name for name in _TOKEN_TYPE_NAMES if name in parameter_names), None)
        with ExitStack() as stack:
            # Token types make Gemma's attention bidirectional within an image.
            if type_name and not self._has_mrope:
                inputs[type_name] = is_soft_token.long()
                if self._is_packed:
                    length = max(input_ids.shape[1], *map(len, self._sequence_slots))
                    inputs[type_name] = torch.arange(2 * length, device=input_ids.device)[None] // length
                    stack.enter_context(transform_masks(partial(_allow_later_keys, length)))
            output = forward(**inputs)
        self._is_prefilled = True
        return output

    def run_decoder(self, forward: Callable[..., Any], *, inputs_embeds: Tensor, **inputs: Any) -> Any:
        if self._has_mrope:
            inputs["position_ids"] = self._shift_positions(inputs.get("position_ids"), inputs_embeds)
        if not self._is_prefilled and (soft_tokens := self._collect_soft_tokens()):
            slots, embeddings = (tensor.to(inputs_embeds.device) for tensor in soft_tokens)
            first_layer, *deepstack_layers = embeddings.to(inputs_embeds.dtype)
            inputs_embeds = (
                inputs_embeds.flatten(0, 1).index_copy(0, slots, first_layer).view_as(inputs_embeds)
            )
            if deepstack_layers:
                mask = slots.new_zeros(inputs_embeds.shape[:2], dtype=torch.bool)
                mask.view(-1)[slots] = True
                inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deepstack_layers}
        return forward(inputs_embeds=inputs_embeds, **inputs)

    @property
    def _has_mrope(self) -> bool:
        return len(next(iter(self._encodings.values())).position_shifts) > 0

    def _collect_soft_tokens(self) -> tuple[Tensor, Tensor] | None:
        """Return the ascending slots (num_tokens,) and embeddings (num_layers, num_tokens, hidden_size)."""
        images_by_slot: dict[int, tuple[np.ndarray, Tensor]] = {}
        for slots, images in zip(self._sequence_slots, self._images_by_sequence, strict=True):
            for virtual_id, positions in images:
                image_slots = slots[positions]
                start = int((image_slots < 0).sum())
                if start == len(image_slots):
                    continue
                # Sequences that share an image have the same slots, unless one ends inside it.
                previous = images_by_slot.get(int(image_slots[start]))
                if previous is None or len(previous[0]) < len(image_slots) - start:
                    embeddings = self._encodings[virtual_id].embeddings[:, start : len(image_slots)]
                    images_by_slot[int(image_slots[start])] = image_slots[start:], embeddings
        if not images_by_slot:
            return None
        all_slots, all_embeddings = zip(
            *(images_by_slot[slot] for slot in sorted(images_by_slot)), strict=True
        )
        return torch.from_numpy(np.concatenate(all_slots)), torch.cat(all_embeddings, 1)

    def _shift_positions(self, position_ids: Tensor | None, inputs_embeds: Tensor) -> Tensor:
        """Return M-RoPE positions (3, batch_size, length), from the token indices in `position_ids`."""
        batch_size, length = inputs_embeds.shape[:2]
        shifts = np.zeros((3, batch_size * length), np.int64)
        for row, (slots, images) in enumerate(
            zip(self._sequence_slots, self._images_by_sequence, strict=True)
        ):
            sequence_shifts = np.zeros((3, len(slots) + 1), np.int64)
            for virtual_id, positions in images:
                image_shifts = self._encodings[virtual_id].position_shifts.numpy()
                span = sequence_shifts[:, positions[0] : positions[0] + image_shifts.shape[1]]
                span += image_shifts[:, : span.shape[1]]
                sequence_shifts[:, positions[0] + image_shifts.shape[1] :] += image_shifts[:, -1:]
            if self._is_prefilled:
                shifts[:, row] = sequence_shifts[:, -1]
            else:
                shifts[:, slots[slots >= 0]] = sequence_shifts[:, :-1][:, slots >= 0]
        if position_ids is None:
            position_ids = torch.arange(length, device=inputs_embeds.device)
        indices = position_ids[0] if position_ids.ndim == 3 else position_ids
        return indices + torch.from_numpy(shifts).to(indices.device).view(3, batch_size, length)


def _allow_later_keys(length: int, mask_function: MaskFunction) -> MaskFunction:
    """Return a mask that allows a key after its query wherever the layer would within one image.

    A packed pass evaluates masks on positions, which its sequences share, so no position is an image's own.
    The token types therefore describe `length` text tokens and then one image, and later keys are evaluated
    in that image. Packed attention restricts them to the query's image, with `find_attention_ends`.
    """

    def compute_mask(query_positions: Tensor, key_positions: Tensor) -> Tensor:
        mask = mask_function(query_positions, key_positions)
        in_image = mask_function(query_positions + length, key_positions + length)
        return torch.where(key_positions > query_positions, in_image, mask)

    return compute_mask


def _get_final_shift(image: EncodedImage) -> int:
    return int(image.position_shifts[:1, -1].sum())
