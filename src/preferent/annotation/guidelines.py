"""`--guidelines`: the path of a text file, or the text itself."""

import os
import re
from pathlib import Path

from preferent.errors import ConfigError

_PATH_PATTERN = re.compile(
    r"[!-~]*[\w/\\]"  # One ASCII word, without the punctuation that ends a sentence.
    r"|(\.{0,2}|~|[a-z]:)[/\\].*"
    r"|.*\.(adoc|docx?|html?|markdown|md|odt|pdf|rst|rtf|text|txt)",
    re.ASCII | re.IGNORECASE,
)


def read_guidelines(text_or_path: str | Path | None) -> str | None:
    if text_or_path is None or (isinstance(text_or_path, str) and not _is_path(text_or_path)):
        return text_or_path
    try:
        return Path(text_or_path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"--guidelines {text_or_path} looks like a path, and cannot be read ({error}). "
            "Give a UTF-8 text file, or a sentence that ends with punctuation."
        ) from error


def _is_path(text: str) -> bool:
    """Spaces are no evidence: a path may have them, and a Chinese sentence has none."""
    # Unlike `Path`, `os.path` does not raise for a name that is too long.
    parent = os.path.dirname(text)  # noqa: PTH120
    return os.path.exists(text) or os.path.isdir(parent) or bool(_PATH_PATTERN.fullmatch(text))  # noqa: PTH110, PTH112
