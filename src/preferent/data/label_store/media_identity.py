"""Identifies images and clips by their content, so that a label follows the content and not the path."""

import hashlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from preferent.common.disk_list import encode_json
from preferent.common.hashing import hash_text
from preferent.data import media

UNKNOWN_DIGEST = ""


class EncodedItem(NamedTuple):
    """A row of the `items` table: a prompt with its completions.

    `body` is the JSON `[prompt, completions, tools]`, and `media_digests` maps each path in it to the digest
    of that file. `identity` ignores the paths and the order of the completions, and is None without media.
    """

    body: str
    media_digests: dict[str, str]
    identity: str | None

    @property
    def encoded_media(self) -> str | None:
        return encode_json(self.media_digests) if self.media_digests else None

    @property
    def digest(self) -> bytes:
        return hashlib.blake2b((self.body + (self.encoded_media or "")).encode(), digest_size=16).digest()


def encode_item(body: list[Any], get_digest: Callable[[str], str]) -> EncodedItem:
    """`body` is `[prompt, completions, tools]`, and `get_digest` takes a path in it."""
    prompt, completions, tools = body
    digests: dict[str, str] = {}
    if not all(isinstance(text, str) for text in (prompt, *completions)):
        prompt, completions = media.map_paths(
            [prompt, completions], lambda path: digests.setdefault(path, get_digest(path))
        )
    identity = None
    if digests and UNKNOWN_DIGEST not in digests.values():
        identity = f"{hash_text(encode_json([prompt, sorted(map(encode_json, completions)), tools])):016x}"
    return EncodedItem(encode_json(body), digests, identity)


def hash_file(path: Path) -> str:
    """Return the file's SHA-256, or `UNKNOWN_DIGEST` if it cannot be read."""
    try:
        status = path.stat()
        if not path.is_file():
            return UNKNOWN_DIGEST
        return _hash_file_version(path, status.st_ino, status.st_ctime_ns, status.st_size)
    except OSError:
        return UNKNOWN_DIGEST


def has_replaced_file(directory: Path, media_digests: Mapping[str, str]) -> bool:
    """Whether a path now has other content. A missing file does not count, since it misleads nobody."""
    return any(
        digest != UNKNOWN_DIGEST and hash_file(directory / path) not in (digest, UNKNOWN_DIGEST)
        for path, digest in media_digests.items()
    )


def make_media_name(salt: str, path: str, digest: str) -> str:
    """Return an opaque name for a media file, whose real name might reveal its model."""
    return f"{hash_text(salt + path + digest):016x}{Path(path).suffix.lower()}"


@lru_cache(maxsize=2**16)
def _hash_file_version(path: Path, *_file_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
