"""The outputs of frozen vision towers, shared by the models of a process, in bounded memory and disk."""

import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Hashable
from functools import cache, cached_property
from typing import IO, NamedTuple

import safetensors.torch
from torch import Tensor

_MAX_MEMORY_BYTES = 2**27
_MAX_FILE_BYTES, _MAX_FREE_SPACE_FRACTION = 2**35, 0.25


class EncodedImage(NamedTuple):
    """What a text decoder receives for one image, on the host.

    `position_shifts` are the M-RoPE positions minus the token indices, from the first soft token through the
    token after the last. They have no rows for a model with one-dimensional positions.
    """

    embeddings: Tensor  # (1 + num_deepstack_layers, num_soft_tokens, hidden_size)
    position_shifts: Tensor  # (3 or 0, span_length + 1)


class ImageCache:
    """Recent entries are in memory. A temporary file also keeps the earliest, since epochs scan the data."""

    def __init__(self, max_memory_bytes: int, max_file_bytes: int) -> None:
        self._remaining_memory_bytes, self._max_file_bytes = max_memory_bytes, max_file_bytes
        self._recent_images: OrderedDict[Hashable, EncodedImage] = OrderedDict()
        self._file_spans: dict[Hashable, tuple[int, int]] = {}
        self._file_size = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def get(self, key: Hashable) -> EncodedImage | None:
        if key in self._recent_images:
            self._recent_images.move_to_end(key)
            return self._recent_images[key]
        if key not in self._file_spans:
            return None
        offset, byte_count = self._file_spans[key]
        self._file.seek(offset)
        return EncodedImage(**safetensors.torch.load(self._file.read(byte_count)))

    def put(self, key: Hashable, image: EncodedImage) -> None:
        self._recent_images[key] = image
        self._remaining_memory_bytes -= image.embeddings.nbytes
        while self._remaining_memory_bytes < 0:
            self._remaining_memory_bytes += self._recent_images.popitem(last=False)[1].embeddings.nbytes
        if key not in self._file_spans and self._file_size + image.embeddings.nbytes <= self._max_file_bytes:
            self._append_to_file(key, safetensors.torch.save(image._asdict()))

    def _append_to_file(self, key: Hashable, content: bytes) -> None:
        try:
            self._file.seek(self._file_size)
            self._file.write(content)
            self._file.flush()
        except OSError:  # The disk is full. Further images are encoded again when they leave the memory.
            self._max_file_bytes = 0
            return
        self._file_spans[key] = self._file_size, len(content)
        self._file_size += len(content)


def get_image_cache() -> ImageCache:
    return _create_cache(os.getpid())


@cache
def _create_cache(process_id: int) -> ImageCache:
    """A forked rank must not share its parent's file."""
    free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    return ImageCache(_MAX_MEMORY_BYTES, min(_MAX_FILE_BYTES, int(_MAX_FREE_SPACE_FRACTION * free_bytes)))
