"""The tool, the environment and the data of the agent examples."""

import runpy
import tomllib
from pathlib import Path

import pytest

from preferent.data.reader import read_dataset
from preferent.text.config import GRPOConfig, SFTConfig
from preferent.text.rollout.toolset import Toolset

ROOT = Path(__file__).parents[1]


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["calculator", "guessing_game"])
def test_demonstrations_have_the_tool_definitions_of_grpo(name, tmp_path, monkeypatch):
    load_example(name)["write_data"](tmp_path / "data" / name)
    monkeypatch.chdir(ROOT)
    sft, grpo = (
        tomllib.loads(Path(f"examples/{name}-{stage}.toml").read_text()) for stage in ("sft", "grpo")
    )
    toolset = Toolset(GRPOConfig(model="", out="", **grpo))
    test_rows = toolset.prepare_dataset(read_dataset(tmp_path / grpo["eval_data"], prompts_only=True))
    demonstrations = read_dataset(tmp_path / SFTConfig(out="", **sft).data)
    assert demonstrations[0].tools == test_rows[0].tools


def test_calculator_evaluates_only_arithmetic():
    calculate = load_example("calculator")["calculate"]
    assert [calculate(text) for text in ("-2 + 3 * (4 - 1)", "1 / 8", " 0.1 + 0.2")] == ["7", "0.125", "0.3"]
    for text in ("9 ** 9 ** 9", "print(1)", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(text)


def test_binary_search_wins_every_game_without_penalty():
    example = load_example("guessing_game")
    game = example["GuessingGame"]()
    for seed in range(50):
        game.reset(seed=seed)
        assert (game.get_reward(), *example["penalize_wasted_guesses"]([game])) == (0, -1)
        low, high = 1, 12
        while (hint := game.guess(number := (low + high) // 2)) != "correct":
            low, high = (number + 1, high) if hint == "higher" else (low, number - 1)
        assert (game.get_reward(), *example["penalize_wasted_guesses"]([game])) == (1, 0)
