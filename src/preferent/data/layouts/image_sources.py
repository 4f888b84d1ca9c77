"""Resolves the ways in which datasets refer to an image: a path, a data URL, base64, or embedded bytes."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from preferent.data import images, media
from preferent.data.errors import RowError, quote_value
from preferent.data.images import ImageFile

# In descending priority: `datasets` stores an embedded image's original file name beside its bytes.
SOURCE_KEYS = ("bytes", "base64", "image", "image_url", "source", "data", "path", "url")

_DATA_URL_START = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_URL_START = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# The signatures of PNG, JPEG, GIF and WebP.
_BASE64_PREFIXES = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")


def resolve_image(source: Any, directory: Path) -> ImageFile:
    """Validate the image that `source` refers to. A path is relative to `directory`, or else to the cwd."""
    if isinstance(source, dict):
        if image := images.find_image(str(source.get(media.DIGEST_KEY))):
            return image
        if key := next((key for key in SOURCE_KEYS if source.get(key)), None):
            return resolve_image(source[key], directory)
    if not isinstance(source, str) or not (source := source.strip()):
        raise RowError(
            f"{quote_value(source)} is not an image. Give a path, a data URL, a file's bytes or a PIL image."
        )
    if match := _DATA_URL_START.match(source):
        return _decode_base64(source[match.end() :])
    if source.startswith(_BASE64_PREFIXES):
        return _decode_base64(source)
    if source.startswith("file://"):
        source = url2pathname(source.removeprefix("file:"))
    elif _URL_START.match(source):
        raise RowError(
            f"the image {quote_value(source)} is a URL, and no URL is fetched. Give a downloaded file."
        )
    return images.register_file(_find_file(source, directory))


def _decode_base64(text: str) -> ImageFile:
    try:
        content = base64.b64decode(text + "==", altchars="-_")
    except ValueError:
        raise RowError(f"the image {quote_value(text)} is not valid base64. Encode it again.") from None
    return images.register_bytes(content)


def _find_file(path: str, directory: Path) -> Path:
    for name in dict.fromkeys([path, path.replace("\\", "/")]):
        for candidate in (directory / name, Path(os.path.expanduser(name))):  # noqa: PTH111 (Path may raise)
            if os.path.isfile(candidate):  # noqa: PTH113 (Path raises on a name that is too long)
                return candidate
    location = "" if Path(path).is_absolute() else f" in {directory.resolve()}"
    raise RowError(
        f"the image {quote_value(path)} does not exist{location}. Fix the path, or remove the row."
    )
