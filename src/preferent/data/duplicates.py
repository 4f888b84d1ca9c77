"""Near-duplicate detection by hashing: which examples must stay on one side of a split."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b

import numpy as np

from preferent.common.hashing import hash_text
from preferent.data import media
from preferent.data.records import Example, Message, Text, compute_prompt_key, serialize_text

# Shorter completions ("Yes", "42") coincide between unrelated prompts.
MIN_COMPLETION_BYTES = 16
# Text shared by more prompts than an eighth of the data, clamped to this range, is boilerplate.
GROUP_SIZE_LIMIT_RANGE = (8, 64)

_WRAPPING_CHARACTERS = " *_`'\"“”«»\N{ZERO WIDTH SPACE}"
_SYSTEM_ROLES = ("system", "developer")
_NON_ASCII = re.compile(r"[^\0-\x7f]+")
_FORMULA_CHARACTER = re.compile(r"[-0-9*/%#&\\()\[\]{}=]")
# NFKC would turn 2³ into 23.
_EXPONENT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹¼-¾])")
_NUMBER_SEPARATOR = re.compile(r"([0-9])(?![.:]\d)[ ,;.:!?]+(?=\d)")
_SIGNIFICANT_PUNCTUATION = re.compile(
    r"""([-*/%\#&\\()\[\]{}.:!](?:
        (?<=\d[.:])(?=\d) | (?<=!)(?==)  # 2.5, 2:30, !=
        | (?<![.:!])(?:  # an operator or a bracket next to a digit or a one-letter variable
            (?<=\d.) | (?<=\d\ .) | (?<=\b[a-z].) | (?<=\b[a-z]\ .) | (?=\ ?(?:\d|[a-z]\b))
        )
    ))""",
    re.VERBOSE,
)


class _DeletionTable(dict[int, int | None]):
    """A lazy `str.translate` table that deletes punctuation, white space and invisible characters."""

    def __missing__(self, code_point: int) -> int | None:
        character = chr(code_point)
        category = unicodedata.category(character)
        is_deleted = category[0] == "P" or category == "Cf" or character.isspace() or character in "`~"
        self[code_point] = None if is_deleted else code_point
        return self[code_point]


_DELETION_TABLE = _DeletionTable()
_DELETED_ASCII = bytes(code_point for code_point in range(128) if _DELETION_TABLE[code_point] is None)


def _delete_punctuation(text: str) -> str:
    """Apply `_DELETION_TABLE`. `bytes.translate` handles the ASCII characters, since it is much faster."""
    text = text.encode(errors="replace").translate(None, _DELETED_ASCII).decode()
    return text if text.isascii() else _NON_ASCII.sub(lambda match: match[0].translate(_DELETION_TABLE), text)


def normalize_text(text: str) -> str:
    """Remove differences in case, Unicode form, white space and punctuation, except inside formulas."""
    if not unicodedata.is_normalized("NFKC", text):
        text = unicodedata.normalize("NFKC", _EXPONENT.sub("^", text))
    text = text.casefold().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    if not _FORMULA_CHARACTER.search(text):
        return _delete_punctuation(text) or text.strip()
    stripped_text = " ".join(text.split()).lstrip(_WRAPPING_CHARACTERS + "([{#").removeprefix("- ")
    stripped_text = stripped_text.rstrip(_WRAPPING_CHARACTERS + ")]}-.,;:!?")
    segments = _SIGNIFICANT_PUNCTUATION.split(_NUMBER_SEPARATOR.sub("\\1\0", stripped_text))
    segments[::2] = map(_delete_punctuation, segments[::2])
    return "".join(segments) or text.strip()


def _hash_prefixes(messages: list[Message]) -> Iterator[tuple[int, int]]:
    """Yield each non-system message's index, with the hash of the normalized conversation through it."""
    hasher = blake2b(digest_size=8)
    for index, message in enumerate(messages):
        if (role := message["role"]) not in _SYSTEM_ROLES:
            hasher.update(
                f"{role}\1{normalize_text(serialize_text([message], role))}\1".encode(errors="replace")
            )
            yield index, int.from_bytes(hasher.digest())


def _hash_prompts(example: Example) -> list[int]:
    """Hash the normalized prompt. A complete conversation has one prompt for each user turn."""
    if example.task_key:
        return []
    prompt = example.prompt
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
    if prompt:
        return [key for _, key in _hash_prefixes(prompt)][-1:]
    if example.completions and isinstance(messages := example.completions[0], list):
        return [key for index, key in _hash_prefixes(messages) if messages[index]["role"] == "user"]
    return [
        hash_text(
            "\1".join(
                sorted(normalize_text(serialize_text(text, "assistant")) for text in example.completions)
            )
        )
    ]


def _hash_completion(completion: Text) -> tuple[int, int]:
    """Return the hash and the byte count of a normalized completion."""
    text = _delete_punctuation(
        unicodedata.normalize("NFKC", serialize_text(completion, "assistant")).casefold()
    )
    encoded = text.encode(errors="replace")
    return int.from_bytes(blake2b(encoded, digest_size=8).digest()), len(encoded)


class DuplicateIndex:
    """A few 64-bit hashes for each example, and none of its text."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._exact_keys, self._normalized_keys = array("Q"), array("Q")
        self._turn_indices, self._turn_keys = array("q"), array("Q")
        self._link_indices, self._link_keys = array("q"), array("Q")
        self._single_indices, self._single_keys = array("q"), array("Q")
        self.extend(examples)

    def __len__(self) -> int:
        return len(self._exact_keys)

    @property
    def exact_keys(self) -> np.ndarray:
        """The `compute_prompt_key` of each example."""
        return np.array(self._exact_keys, np.uint64)

    def extend(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self.add(example)

    def add(self, example: Example) -> int:
        """Index `example`, and return its `compute_prompt_key`."""
        index, exact_key = len(self), compute_prompt_key(example)
        normalized_key, *turn_keys = _hash_prompts(example) or [exact_key]
        self._exact_keys.append(exact_key)
        self._normalized_keys.append(normalized_key)
        for key in turn_keys:
            self._turn_indices.append(index)
            self._turn_keys.append(key)
        if example.completions:
            self._add_completions(index, example)
        if not isinstance(example.prompt, str):
            self._add_images(index, example)
        return exact_key

    def _add_images(self, index: int, example: Example) -> None:
        """Different questions about one image are linked, since training on one reveals the image."""
        for part in media.list_image_parts(example.prompt or [*example.completions, ""][0]):
            if digest := part.get(media.DIGEST_KEY):
                self._link_indices.append(index)
                self._link_keys.append(hash_text(str(digest)))

    def _add_completions(self, index: int, example: Example) -> None:
        """A rejected completion alone never links examples: it is often canned, or another row's chosen."""
        keys, byte_counts = zip(*map(_hash_completion, example.completions), strict=True)
        if sum(byte_counts) < MIN_COMPLETION_BYTES:
            return
        if len(keys) == 1:
            self._single_indices.append(index)
            self._single_keys.append(keys[0])
            return
        self._link_indices.append(index)
        self._link_keys.append(sum(keys) % 2**64)
        if len(example.comparisons) == 1:
            chosen_index, _, preference = example.comparisons[0]
            if preference > 0.5 and byte_counts[chosen_index] >= 2 * MIN_COMPLETION_BYTES:
                self._link_indices.append(index)
                self._link_keys.append(keys[chosen_index])

    def compute_prompt_keys(self) -> np.ndarray:
        """Return a key for each example that copies of one prompt share.

        Too many variants of one normalized prompt mean that the task is in what normalization removed, such
        as a document in the system prompt. Those examples keep their exact keys.
        """
        exact_keys, normalized_keys = self.exact_keys, np.array(self._normalized_keys, np.uint64)
        _, first_indices = np.unique(exact_keys, return_index=True)
        keys, variant_counts = np.unique(normalized_keys[first_indices], return_counts=True)
        boilerplate_keys = keys[variant_counts > _get_group_size_limit(len(first_indices))]
        return np.where(np.isin(normalized_keys, boilerplate_keys), exact_keys, normalized_keys)

    def compute_group_keys(self) -> np.ndarray:
        """Return a key for each example that examples with the same prompt or completions share.

        It is the exact key of one member, so data without near-duplicates is grouped by `compute_prompt_key`.
        """
        prompt_keys, prompt_ids = np.unique(self.compute_prompt_keys(), return_inverse=True)
        group_ids = _merge_linked_prompts(len(prompt_keys), *self._collect_links(prompt_ids))[prompt_ids]
        # The lowest keys are held out, so taking the minimum key would overrepresent large groups there.
        swapped_keys = np.full(len(prompt_keys), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(swapped_keys, group_ids, self.exact_keys.byteswap())
        return swapped_keys[group_ids].byteswap()

    def _collect_links(self, prompt_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return prompt ids and completion hashes. Single-completion rows of one prompt count as one set."""
        single_ids, single_keys = _sort_unique_pairs(
            prompt_ids[np.array(self._single_indices, int)], np.array(self._single_keys, np.uint64)
        )
        set_ids, starts = np.unique(single_ids, return_index=True)
        return (
            np.concatenate([prompt_ids[np.array(self._link_indices, int)], set_ids]),
            np.concatenate([np.array(self._link_keys, np.uint64), np.add.reduceat(single_keys, starts)]),
        )

    def collect_prompt_digests(self, indices: np.ndarray) -> np.ndarray:
        """Return the digests by which `match_prompts` recognizes the prompts of these examples."""
        turn_keys = np.array(self._turn_keys, np.uint64)[np.isin(self._turn_indices, indices)]
        return np.concatenate([self.compute_prompt_keys()[indices], turn_keys])

    def match_prompts(self, contains: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return a mask of the examples with a prompt digest for which `contains` is true."""
        mask = contains(self.exact_keys) | contains(np.array(self._normalized_keys, np.uint64))
        mask[np.array(self._turn_indices, int)[contains(np.array(self._turn_keys, np.uint64))]] = True
        return mask

    def match_examples(self, reference_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the examples that duplicate one of the examples at `reference_indices`."""
        group_keys, digests = self.compute_group_keys(), self.collect_prompt_digests(reference_indices)
        has_same_prompt = self.match_prompts(lambda keys: np.isin(keys, digests))
        return has_same_prompt | np.isin(group_keys, group_keys[reference_indices])


def _get_group_size_limit(prompt_count: int) -> int:
    return int(np.clip(prompt_count // 8, *GROUP_SIZE_LIMIT_RANGE))


def _sort_unique_pairs(primary: np.ndarray, secondary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((secondary, primary))
    primary, secondary = primary[order], secondary[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (primary[1:] != primary[:-1]) | (secondary[1:] != secondary[:-1])
    return primary[is_first], secondary[is_first]


def _merge_linked_prompts(prompt_count: int, prompt_ids: np.ndarray, link_keys: np.ndarray) -> np.ndarray:
    """Return each prompt's group id. A link that would exceed the group size limit is skipped."""
    size_limit = _get_group_size_limit(prompt_count)
    link_keys, prompt_ids = _sort_unique_pairs(link_keys, prompt_ids)
    _, starts, counts = np.unique(link_keys, return_index=True, return_counts=True)
    is_link = (counts > 1) & (counts <= size_limit)
    group_ids, members = np.arange(prompt_count), dict[int, list[int]]()
    for start, count in zip(starts[is_link].tolist(), counts[is_link].tolist(), strict=True):
        linked_ids = set(group_ids[prompt_ids[start : start + count]].tolist())
        merged = [member for group_id in linked_ids for member in members.get(group_id, [group_id])]
        if len(linked_ids) > 1 and len(merged) <= size_limit:
            for group_id in linked_ids:
                members.pop(group_id, None)
            members[min(linked_ids)] = merged
            group_ids[merged] = min(linked_ids)
    return group_ids
