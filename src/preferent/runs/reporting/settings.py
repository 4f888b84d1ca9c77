"""The settings of runs as table rows: those that differ, those that were set, and the defaults."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from preferent.common.config import parse_key_values
from preferent.common.hashing import hash_text
from preferent.runs.stored_config import serialize_option

type SettingRows = dict[str, list[str]]  # By dotted name.

EXPLICIT_OPTIONS_KEY = "explicit_options"
_FINGERPRINT_KEYS = {"fingerprints": "content", "result_fingerprints": "code"}
_HIDDEN_KEYS = {"out", "format_version", EXPLICIT_OPTIONS_KEY, *_FINGERPRINT_KEYS}
# An earlier release did not record which options were set, so only these are taken to be.
_MAIN_OPTIONS = (
    "model",
    "baseline",
    "judge",
    "data",
    "eval_data",
    "reward",
    "env",
    "env_options",
    "recipe",
    "lr",
)
_KEY_VALUE_ITEM = re.compile(r"[\w.-]+=")
_ABSENT = "not set"


class SettingTables(NamedTuple):
    """A row of `differing` has a cell for each run, and any other row has one cell."""

    differing: SettingRows
    explicit: SettingRows
    remaining: SettingRows


def list_explicit_options(config: Any) -> list[str]:
    """Return the names of the options that differ from their defaults. Call it before any is resolved."""
    return [
        field.name
        for field in fields(config)
        if serialize_option(getattr(config, field.name)) != serialize_option(field.default)
    ]


def build_setting_tables(configs: Sequence[Mapping[str, Any]]) -> SettingTables:
    """Each setting of the `config.json` files is in exactly one table."""
    columns = [flatten_config(config) for config in configs]
    explicit_names = {"command"}.union(
        *(config.get(EXPLICIT_OPTIONS_KEY, _MAIN_OPTIONS) for config in configs)
    )
    tables = SettingTables({}, {}, {})
    fingerprints = _find_changed_fingerprints(configs)
    for name in dict.fromkeys([*(name for column in columns for name in column), *fingerprints]):
        option_name = name.partition(".")[0]
        values = [column.get(name) for column in columns]
        cells = [format_value(value) for value in values]
        if name in fingerprints:
            cells = [
                f"{cell} ({note})" if note else cell
                for cell, note in zip(cells, fingerprints[name], strict=True)
            ]
        is_explicit = option_name in explicit_names
        # The default of an option that only some of the runs have is not a difference.
        compared_values = [
            value
            for value, config in zip(values, configs, strict=True)
            if is_explicit or option_name in config
        ]
        if name in fingerprints or any(value != compared_values[0] for value in compared_values):
            tables.differing[name] = cells
        elif is_explicit and values[0] is not None:
            tables.explicit[name] = cells[:1]
        else:
            tables.remaining[name] = [format_value(compared_values[0])]
    return tables


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give each nested option a dotted name, such as `env_options.g`."""
    return dict(_iterate_leaves({name: value for name, value in config.items() if name not in _HIDDEN_KEYS}))


def format_value(value: Any) -> str:
    if value is None:
        return _ABSENT
    if isinstance(value, list):
        return " ".join(map(format_value, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _iterate_leaves(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        items = [value] if isinstance(value, str) and name.endswith(("_options", "_kwargs")) else value
        if isinstance(items, list) and all(
            isinstance(item, str) and _KEY_VALUE_ITEM.match(item) for item in items
        ):
            value = parse_key_values(name, items)
        if not isinstance(value, dict):
            yield prefix + name, value
        elif value:
            yield from _iterate_leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, None


def _find_changed_fingerprints(configs: Sequence[Mapping[str, Any]]) -> SettingRows:
    """Return a note for each run, such as "content 3fa2b1", on each input whose content differs."""
    notes: SettingRows = {}
    for key, description in _FINGERPRINT_KEYS.items():
        for name in dict.fromkeys(name for config in configs for name in config.get(key, {})):
            digests = [config.get(key, {}).get(name) for config in configs]
            if name not in notes and len(set(map(str, filter(None, digests)))) > 1:
                notes[name] = [
                    f"{description} {hash_text(str(digest)) >> 40:06x}" if digest else ""
                    for digest in digests
                ]
    return notes
