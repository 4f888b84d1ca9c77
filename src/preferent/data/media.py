"""Images and clips: typed content parts of a message, each with the path of its file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

ContentPart = dict[str, Any]
Message = dict[str, Any]

DIGEST_KEY = "sha256"
PART_TYPES = ("image", "clip", "video")
# SVG is excluded, since it can contain scripts.
CONTENT_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".avif": "image/avif",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}


def make_image_completion(path: str | os.PathLike[str]) -> list[Message]:
    return [{"role": "assistant", "content": [{"type": "image", "path": os.fspath(path)}]}]


def make_clip_completion(path: str | os.PathLike[str]) -> list[Message]:
    """Return a completion that is one looping clip: a GIF, an animated WebP or a video."""
    return [{"role": "assistant", "content": [{"type": "clip", "path": os.fspath(path)}]}]


def get_content_type(path: str) -> str:
    """Return the MIME type, or "" for a file that must not be served to a browser."""
    return CONTENT_TYPES.get(Path(path).suffix.lower(), "")


def is_file_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in PART_TYPES and isinstance(value.get("path"), str)


def is_image_part(value: Any) -> bool:
    return is_file_part(value) and value["type"] == "image"


def list_image_parts(text: str | list[Message]) -> list[ContentPart]:
    contents = [] if isinstance(text, str) else [message.get("content") for message in text]
    return [
        part for content in contents if isinstance(content, list) for part in content if is_image_part(part)
    ]


def describe_content(content: str | list[ContentPart]) -> str:
    """Return a message's text, with the type of each other part in brackets."""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", f"[{part['type']}]")) for part in content)


def map_file_parts(value: Any, transform: Callable[[ContentPart], ContentPart]) -> Any:
    """Copy a row, a message or a list of them, with `transform` applied to each file part."""
    if is_file_part(value):
        return transform(value)
    if isinstance(value, dict):
        return {name: map_file_parts(item, transform) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_file_parts(item, transform) for item in value]
    return value


def map_paths(value: Any, transform: Callable[[str], str]) -> Any:
    """Copy `value` with `transform` applied to each path, and without digests, which no file stores."""
    return map_file_parts(value, lambda part: _omit_key(part, DIGEST_KEY) | {"path": transform(part["path"])})


def remove_image_paths(value: Any) -> Any:
    """Copy `value` for hashing: a validated image is identified by its digest alone."""
    return map_file_parts(value, lambda part: _omit_key(part, "path") if DIGEST_KEY in part else part)


def _omit_key(part: ContentPart, key: str) -> ContentPart:
    return {name: value for name, value in part.items() if name != key}


def get_relative_path(file: Path, directory: Path) -> str:
    return Path(os.path.relpath(os.path.realpath(file), os.path.realpath(directory))).as_posix()


def rebase_paths(value: Any, source_directory: Path, target_directory: Path) -> Any:
    """Copy `value`, making its paths relative to `target_directory` instead of `source_directory`."""
    return map_paths(value, lambda path: get_relative_path(source_directory / path, target_directory))
