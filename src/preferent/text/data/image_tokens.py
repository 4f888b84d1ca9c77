"""Images inside token ids.

Each soft token of an image is the same virtual id, which lies outside every vocabulary and is derived from
the image's content. Prefix trees, prefix caches and digests therefore share and distinguish images as they
do text. `modeling.vision` replaces the ids with embeddings.
"""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from preferent.common.hashing import hash_text
from preferent.data.images import ImageFile
from preferent.errors import ConfigError, DataError, ModelError
from preferent.text.data.image_markers import make_marker, split_at_markers
from preferent.text.data.prefix_tree import PackedBatch, TokenIds
from preferent.text.model_source import ModelSource

FIRST_IMAGE_ID = 2**30
_ID_COUNT = 2**31 - FIRST_IMAGE_ID
_PROCESSOR_FILENAMES = ("processor_config.json", "preprocessor_config.json")


class ImageExpansion(NamedTuple):
    """The text that a processor substitutes for a placeholder, and the number of soft tokens in it."""

    text: str
    token_count: int


class TokenizedImage(NamedTuple):
    file: ImageFile
    tokenizer: ImageTokenizer
    token_count: int


_images_by_id: dict[int, TokenizedImage] = {}


class ImageTokenizer:
    """A model's processor, which is loaded on the first image. `kwargs` override its saved settings."""

    def __init__(self, source: ModelSource, kwargs: Mapping[str, Any]) -> None:
        self._source, self.kwargs = source, dict(kwargs)
        self.is_supported = supports_images(source)
        self._expansions_by_size: dict[tuple[int, int], ImageExpansion] = {}
        if kwargs:
            self._validate_kwargs()

    @cached_property
    def soft_token_id(self) -> int:
        """The vocabulary's id for the tokens whose embeddings come from the vision tower."""
        return self._source.config.image_token_id

    @cached_property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return str(self._processor.image_token)

    @cached_property
    def delimited_placeholder(self) -> str:
        """`placeholder` within the delimiters that Qwen's processor leaves to the chat template."""
        start, end = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return f"{start}{self.placeholder}{end}"

    @cached_property
    def fingerprint(self) -> str:
        return f"{hash_text(f'{self.soft_token_id}{self._processor.to_json_string()}'):016x}"

    def require_support(self, location: str) -> None:
        """Raise unless the model reads images."""
        if not self.is_supported:
            raise DataError(
                f"{location or 'A row'}: the row has an image, and {self._source.display_name} reads only "
                "text. Use a vision-language model, or pass --columns images= if the text stands alone."
            )

    def expand(self, image: ImageFile) -> ImageExpansion:
        """The expansion depends only on the image's size, so the processor runs once for each size."""
        if image.size not in self._expansions_by_size:
            token_ids = self._run_processor(image, self.placeholder)["input_ids"][0].tolist()
            backend = self._processor.tokenizer.backend_tokenizer
            text = backend.decode(token_ids, skip_special_tokens=False)
            token_count = token_ids.count(self.soft_token_id)
            if not token_count or backend.encode(text, add_special_tokens=False).ids != token_ids:
                raise ModelError(
                    f"The processor of {self._source.display_name} does not expand {self.placeholder} into "
                    f"tokens of its config's image_token_id ({self.soft_token_id}). Use another model."
                )
            self._expansions_by_size[image.size] = ImageExpansion(text, token_count)
        return self._expansions_by_size[image.size]

    def get_virtual_id(self, image: ImageFile) -> int:
        """Hash collisions, which are likely among 30,000 images, are resolved by linear probing."""
        index = hash_text(self.fingerprint + image.digest) % _ID_COUNT
        while (other := _images_by_id.get(FIRST_IMAGE_ID + index)) and (
            other.file.digest != image.digest or other.tokenizer.fingerprint != self.fingerprint
        ):
            index = (index + 1) % _ID_COUNT
        _images_by_id[FIRST_IMAGE_ID + index] = TokenizedImage(image, self, self.expand(image).token_count)
        return FIRST_IMAGE_ID + index

    def build_model_inputs(self, image: ImageFile) -> dict[str, Any]:
        """Return the processor's tensors for one row that holds `image` and then text."""
        return self._run_processor(image, f"{self.delimited_placeholder}.")

    def save_processor(self, directory: Path) -> None:
        """Replace the copied processor files if `kwargs` changed a setting."""
        if self.kwargs:
            for filename in _PROCESSOR_FILENAMES:
                (directory / filename).unlink(missing_ok=True)
            self._processor.to_json_file(directory / _PROCESSOR_FILENAMES[0])

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        source = self._source
        with source.translate_load_errors():
            has_files = any(source.find_file(source.name, filename) for filename in _PROCESSOR_FILENAMES)
            name = source.name if has_files else source.base_name
            processor = AutoProcessor.from_pretrained(name, **source.get_load_options(name), **self.kwargs)
        if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
            raise ModelError(
                f"{source.display_name} has no processor with an image_token, so it cannot read images. "
                f"Add the {' or '.join(_PROCESSOR_FILENAMES)} of the original model."
            )
        return processor

    def _run_processor(self, image: ImageFile, text: str) -> dict[str, Any]:
        pixels = image.load()
        try:
            return dict(
                self._processor(text=[text], images=[[pixels]], add_special_tokens=False, return_tensors="pt")
            )
        except (ValueError, TypeError, LookupError, RuntimeError, ZeroDivisionError) as error:
            hint = "Resize it, or correct --processor-kwargs" if self.kwargs else "Resize it"
            raise DataError(
                f"The processor of {self._source.display_name} rejects the image {image.path} "
                f"({image.size[0]}x{image.size[1]} pixels): {str(error).rstrip('.')}. {hint}."
            ) from error

    def _validate_kwargs(self) -> None:
        """transformers ignores a misspelled key."""
        if not self.is_supported:
            raise ConfigError(f"{self._source.display_name} reads only text. Omit --processor-kwargs.")
        settings = self._processor.to_dict()
        valid_kwargs = getattr(self._processor.image_processor, "valid_kwargs", None)
        names = {
            *settings,
            *settings.get("image_processor", ()),
            *getattr(valid_kwargs, "__annotations__", ()),
        }
        for key in self.kwargs.keys() - names:
            suggestions = get_close_matches(key, sorted(names), 1)
            hint = f"Did you mean `{suggestions[0]}`?" if suggestions else "Remove it."
            raise ConfigError(f"--processor-kwargs sets `{key}`, which the processor does not have. {hint}")


class ExpandedText:
    """`text` has the processor's expansion in place of each image marker of `marked_text`."""

    def __init__(self, marked_text: str, tokenizer: ImageTokenizer) -> None:
        self._tokenizer, self._images, self.text = tokenizer, list[ImageFile](), ""
        # The index at which each segment ends, in `text` and in `marked_text`.
        self._expanded_ends, self._marked_ends = [0], [0]
        for segment in split_at_markers(marked_text):
            if isinstance(segment, str):
                self.text += segment
            else:
                self.text += tokenizer.expand(segment).text
                self._images.append(segment)
                segment = make_marker(segment)
            self._expanded_ends.append(len(self.text))
            self._marked_ends.append(self._marked_ends[-1] + len(segment))

    def restore(
        self, ids: TokenIds, offsets: list[tuple[int, int]]
    ) -> tuple[TokenIds, list[tuple[int, int]]]:
        """Given the encoding of `text`, return it with virtual ids, and with offsets into `marked_text`."""
        if not self._images:
            return ids, offsets
        spans = np.array(offsets)  # (num_tokens, 2)
        is_soft_token = ids == self._tokenizer.soft_token_id
        segment_indices = np.searchsorted(self._expanded_ends, spans[:, 1]) - 1
        for index, image in enumerate(self._images):
            ids[is_soft_token & (segment_indices == 2 * index + 1)] = self._tokenizer.get_virtual_id(image)
        marked_spans = np.interp(spans, self._expanded_ends, self._marked_ends).round().astype(int)
        return ids, [(start, stop) for start, stop in marked_spans.tolist()]


def supports_images(source: ModelSource) -> bool:
    return hasattr(source.config, "image_token_id") and source.is_multimodal


def get_tokenized_image(virtual_id: int) -> TokenizedImage:
    return _images_by_id[virtual_id]


def has_images(token_ids: TokenIds) -> bool:
    return bool(token_ids.max(initial=0) >= FIRST_IMAGE_ID)


def iterate_images(token_ids: TokenIds) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each image's virtual id and the positions of its soft tokens. The last may be truncated."""
    positions = np.flatnonzero(token_ids >= FIRST_IMAGE_ID)
    while len(positions):
        virtual_id = int(token_ids[positions[0]])
        token_count = _images_by_id[virtual_id].token_count
        yield virtual_id, positions[:token_count]
        positions = positions[token_count:]


def find_attention_ends(batch: PackedBatch) -> np.ndarray | None:
    """Return, for each slot, the end of its run of soft tokens, or slot + 1 for text. None without images."""
    ids, positions = batch.ids, batch.positions
    if not (is_image := ids >= FIRST_IMAGE_ID).any():
        return None
    continues_run = is_image[1:] & (ids[1:] == ids[:-1]) & (positions[1:] == positions[:-1] + 1)
    run_ends = np.append(np.flatnonzero(~continues_run) + 1, len(ids))
    return np.repeat(run_ends, np.diff(run_ends, prepend=0))
