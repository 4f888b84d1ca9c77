"""Builds HTML from untrusted strings, which are escaped unless they are `Markup` already."""

import re
import unicodedata
from collections import Counter

from markupsafe import Markup, escape

from preferent.common.formatting import escape_control_characters

_VOID_TAGS = {"hr", "img", "input"}
_RTL_CHARACTER = re.compile(
    "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
)
_INLINE_CODE = re.compile(r"`[^`\n]*`")
_WORD = re.compile(r"[^\W\d_]+")


def build_element(tag: str, *children: str, **attributes: str | bool) -> Markup:
    """`class_` is the attribute `class`, and `data_role` is `data-role`. False values are omitted."""
    start_tag = tag + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{"" if value is True else escape(value)}"'
        for name, value in attributes.items()
        if value
    )
    end_tag = "" if tag in _VOID_TAGS else f"</{tag}>"
    return Markup(f"<{start_tag}>{''.join(map(escape, children))}{end_tag}")


def normalize_text(value: object) -> str:
    """Make control characters visible, since they could hide or reorder the text around them."""
    return escape_control_characters(str(value).replace("\r\n", "\n"))


def detect_direction(text: str) -> str:
    """Return the direction of most words. `dir="auto"` takes the first, which may be a foreign name."""
    if not _RTL_CHARACTER.search(text):
        return "ltr"
    words = _WORD.findall(_INLINE_CODE.sub(" ", text))
    counts = Counter(unicodedata.bidirectional(word[0]) for word in words)
    return "rtl" if counts["R"] + counts["AL"] >= max(counts["L"], 1) else "ltr"
