"""Every command, option, default and choice of commit 08e92d3, as `released_commands.json` records them."""

import json
from dataclasses import MISSING, fields
from functools import reduce
from pathlib import Path
from typing import get_args

import pytest

import preferent
from preferent.cli import main

RELEASED_COMMANDS = json.loads(Path(__file__).with_name("released_commands.json").read_bytes())
# The changelog gives the upgrade step for each.
CHANGED_DEFAULTS = {"max_length": None}
# These now depend on --variant, whose default gives the released values.
GRPO_VARIANT_OPTIONS = ("advantage", "clip")


def list_choices(annotation):
    """Return the values of a Literal, which may be part of a union."""
    return {choice for member in get_args(annotation) for choice in get_args(member) or [member]}


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_python_command_keeps_released_keywords(name):
    released = RELEASED_COMMANDS[name]
    command = reduce(getattr, name.replace("-", "_").split(), preferent)
    options = {field.name: field for field in fields(command.config)}
    assert command.positional == released["positional"]
    required = {key for key, field in options.items() if field.default is field.default_factory is MISSING}
    assert required <= set(released["required"]) <= options.keys()
    for key, default in released["defaults"].items():
        if name == "grpo" and key in GRPO_VARIANT_OPTIONS:
            continue
        current_default = json.loads(json.dumps(options[key].default))
        assert current_default in (default, CHANGED_DEFAULTS.get(key, default)), key
    for key, choices in released["choices"].items():
        assert set(choices) <= list_choices(options[key].type), key


def test_grpo_resolves_released_defaults(train):
    def reward_index(completions, **_):
        return list(range(len(completions)))

    run = train("grpo", reward=reward_index, max_steps=1, group_size=2, max_new_tokens=2)
    stored, released = json.loads((run / "config.json").read_text()), RELEASED_COMMANDS["grpo"]["defaults"]
    assert [stored[key] for key in GRPO_VARIANT_OPTIONS] == [released[key] for key in GRPO_VARIANT_OPTIONS]


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_shell_help_lists_released_options(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main([*name.split(), "--help"])
    listed_words = set(capsys.readouterr().out.replace(",", " ").split())
    released = RELEASED_COMMANDS[name]
    for key in [*released["required"], *released["defaults"]]:
        flag = key.replace("_", "-")
        assert f"--{flag}" in listed_words
        if isinstance(released["defaults"].get(key), bool):
            assert f"--no-{flag}" in listed_words
