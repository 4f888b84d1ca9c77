"""Tokenization in which a special token inside a message stays text, which prevents token injection.

Such a token is escaped before the chat template is applied, by shifting its first character into a private
use plane. That preserves every character offset, and only the template's special tokens remain unescaped.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from preferent.text.data.image_markers import has_markers
from preferent.text.data.image_tokens import ExpandedText, ImageTokenizer
from preferent.text.data.prefix_tree import TokenIds

Offsets = list[tuple[int, int]]

_PRIVATE_USE_OFFSET = 0xF0000
# A shorter text is tokenized in full, which keeps the reported lengths of ordinary rows exact.
_MIN_CLIPPED_CHARACTERS = 2**17
# Clipping a text can change the tokens just before the end.
_CLIP_MARGIN_TOKENS = 256


class EscapingTokenizer:
    """Escapes `reserved_tokens`, by default every special token. `reserved_pattern` matches them.

    With `images`, an image marker is encoded as the processor's tokens, with virtual ids for the soft ones.
    """

    def __init__(
        self,
        tokenizer: Any,
        reserved_tokens: Collection[str] | None = None,
        images: ImageTokenizer | None = None,
    ) -> None:
        self._images = images
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        special_tokens = get_special_tokens(tokenizer)
        reserved_tokens = special_tokens if reserved_tokens is None else reserved_tokens
        self.reserved_ids = {special_tokens[token] for token in reserved_tokens}
        self.reserved_pattern = _compile_alternatives(reserved_tokens)
        self._special_pattern = _compile_alternatives(special_tokens)
        self._escaped_pattern = _compile_alternatives([_escape_token(token) for token in reserved_tokens])
        self.special_prefix, self.special_suffix = get_affixes(tokenizer)

    def escape_special_tokens(self, value: Any) -> Any:
        """Return a copy of a string, or of nested lists and dicts, with its reserved tokens escaped."""
        return _map_strings(value, self._escape_text)

    def _escape_text(self, text: str) -> str:
        return self.reserved_pattern.sub(lambda match: _escape_token(match[0]), text)

    def unescape_special_tokens(self, text: str) -> str:
        return (
            text
            if text.isascii()
            else self._escaped_pattern.sub(lambda match: _unescape_token(match[0]), text)
        )

    def unescape_nested(self, value: Any) -> Any:
        return _map_strings(value, self.unescape_special_tokens)

    def decode(self, ids: list[int], keep_leading_space: bool = False) -> str:
        """SentencePiece drops the space before the first token, so `keep_leading_space` prepends a token."""
        anchor = [min(self.reserved_ids)] if keep_leading_space and self.reserved_ids else []
        text = self._backend.decode(anchor + ids, skip_special_tokens=False)
        return text.removeprefix(self._backend.id_to_token(anchor[0]) or "") if anchor else text

    def clip_text(self, text: str, max_length: int | None) -> str:
        """Return `text`, or a prefix that has more than `max_length` tokens and starts with the same ones."""
        if max_length is None:
            return text
        character_count = max(_MIN_CLIPPED_CHARACTERS, 6 * max_length)
        while character_count < len(text):
            if self.count_tokens(text[:character_count]) > max_length + _CLIP_MARGIN_TOKENS:
                return text[:character_count]
            character_count *= 2
        return text

    def count_tokens(self, text: str) -> int:
        if self.unescape_special_tokens(text) != text or has_markers(text):
            return len(next(self.encode([text]))[0])
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def encode(self, texts: list[str]) -> Iterator[tuple[TokenIds, Offsets]]:
        """Yield each text's token ids, of shape (num_tokens,), and the character span of each token."""
        if self._images is None or not self._images.is_supported or not any(map(has_markers, texts)):
            return self._encode_texts(texts)
        expanded_texts = [ExpandedText(text, self._images) for text in texts]
        encodings = self._encode_texts([expanded.text for expanded in expanded_texts])
        return (
            expanded.restore(*encoding) for expanded, encoding in zip(expanded_texts, encodings, strict=True)
        )

    def _encode_texts(self, texts: list[str]) -> Iterator[tuple[TokenIds, Offsets]]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            if self.unescape_special_tokens(text) != text:
                self._reencode_escaped_segments(text, ids, offsets)
            yield np.array(ids, np.int32), offsets

    def _reencode_escaped_segments(self, text: str, ids: list[int], offsets: Offsets) -> None:
        """Re-encode as plain text, in place, each segment between special tokens that has an escaped one."""
        boundaries = [
            0,
            *(index for match in self._special_pattern.finditer(text) for index in match.span()),
            len(text),
        ]
        self._backend.encode_special_tokens = True
        for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True):
            if (segment := self.unescape_special_tokens(text[start:stop])) != text[start:stop]:
                tokens = list(self._encode_as_plain_text(segment))
                token_slice = slice(
                    bisect_left(offsets, start, key=itemgetter(0)),
                    bisect_right(offsets, stop, key=itemgetter(1)),
                )
                ids[token_slice] = [token_id for token_id, _ in tokens]
                offsets[token_slice] = [(start + left, start + right) for _, (left, right) in tokens]
        self._backend.encode_special_tokens = False

    def _encode_as_plain_text(self, text: str) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yield the id and the character span of each token of `text`, with no reserved token among them."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        for token_id, token, span in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            # A unigram vocabulary contains the special tokens as ordinary subwords, so such a token is split.
            if self.reserved_pattern.fullmatch(token) and token in text[slice(*span)]:
                for substring in (token[:1], token[1:]):
                    yield from ((subword.id, span) for subword in self._backend.model.tokenize(substring))
            else:
                yield token_id, span


def get_special_tokens(tokenizer: Any) -> dict[str, int]:
    added_tokens = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return {token.content: token_id for token_id, token in added_tokens.items() if token.special}


def get_affixes(tokenizer: Any) -> tuple[str, str]:
    """Return the special tokens that the tokenizer puts before and after a single text."""
    probe = tokenizer.backend_tokenizer.encode("a")
    indices = [index for index, attended in enumerate(probe.attention_mask) if attended]
    tokens = [probe.tokens[index] for index in indices]
    is_special = [probe.special_tokens_mask[index] for index in indices]
    text_start, text_stop = is_special.index(0), len(tokens) - is_special[::-1].index(0)
    return "".join(tokens[:text_start]), "".join(tokens[text_stop:])


def _compile_alternatives(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    if isinstance(value, dict):
        return {_map_strings(key, convert): _map_strings(item, convert) for key, item in value.items()}
    return value


def _escape_token(token: str) -> str:
    return chr(ord(token[0]) + _PRIVATE_USE_OFFSET) + token[1:]


def _unescape_token(token: str) -> str:
    return chr(ord(token[0]) - _PRIVATE_USE_OFFSET) + token[1:]
