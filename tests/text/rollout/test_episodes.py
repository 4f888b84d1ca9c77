"""Tools and environments through `sample`, with a backend that plays scripted turns."""

import asyncio
import json
import random
import sqlite3
import threading
import time

import pytest

import preferent
from preferent.cli import main
from preferent.data.reader import read_dataset
from preferent.errors import ConfigError, DataError, EnvError, RewardError
from preferent.text.rollout import episode_runner
from tests import tiny
from tests.scripted_episodes import (
    Counter,
    add,
    echo,
    format_call,
    list_results,
    save_qwen_model,
    script_policies,
)

COUNTER_ROWS = [{"prompt": "Go.", "target": target} for target in (2, 3)]


@pytest.fixture(scope="module")
def qwen_model(tmp_path_factory):
    return save_qwen_model(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def sample_episodes(qwen_model, tmp_path, monkeypatch):
    def run_sample(policy, data=("red",), out="out.jsonl", **options):
        script_policies(monkeypatch, policy)
        rows = [{"prompt": row} if isinstance(row, str) else row for row in data]
        return tiny.read_rows(preferent.sample(model=qwen_model, data=rows, out=tmp_path / out, **options))

    return run_sample


def make_policy(*first_turns):
    """Member `index` starts with `first_turns[index]`, and then repeats the results."""
    return lambda context, index: " ".join(list_results(context)) or first_turns[index]


def increment_twice(context, _):
    return format_call("increment", amount=1) if len(list_results(context)) < 2 else "Done."


def test_sample_writes_episodes_that_rewards_and_trainers_read(sample_episodes, qwen_model, tmp_path):
    calls = format_call("add", left=2, right=3) + "\n" + format_call("echo", text="é")
    received = []

    def count_messages(prompts, completions, **_):
        received.extend([prompts, completions])
        return [len(messages) for messages in completions]

    (row,) = sample_episodes(
        make_policy(calls, "No."), tools=[add, echo], reward=count_messages, group_size=2
    )
    assert [call["function"] for call in row["responses"][0][0]["tool_calls"]] == [
        {"name": "add", "arguments": {"left": 2, "right": 3}},
        {"name": "echo", "arguments": {"text": "é"}},
    ]
    assert row["responses"][0][1:] == [
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "tool", "name": "echo", "content": "é"},
        tiny.make_assistant_message("5 é"),
    ]
    assert received == [[[tiny.make_user_message("red")]] * 2, row["responses"]]
    assert (row["scores"], [tool["function"]["name"] for tool in row["tools"]]) == ([4, 1], ["add", "echo"])
    (example,) = read_dataset(tmp_path / "out.jsonl")
    assert (list(example.completions), example.tools) == (row["responses"], row["tools"])
    preferent.dpo(model=qwen_model, data=tmp_path / "out.jsonl", out=tmp_path / "dpo", eval_fraction=0)


def test_faults_stay_in_their_episodes(sample_episodes):
    stopped = threading.Event()

    def run_action(action: str) -> str:
        """Misbehave.

        Args:
            action: How.
        """
        if action == "loop":
            try:
                while True:
                    time.sleep(0.01)
            finally:
                stopped.set()
        if action == "exit":
            raise SystemExit(3)
        return {"surrogate": "a\ud800", "long": "x" * 10**6}[action]

    async def wait_forever() -> str:
        """Never return."""
        await asyncio.Event().wait()

    expected_results = {
        format_call("add", left="2", right=3.0): "5",
        format_call("echo", text=42): "42",
        format_call("run_action", action="surrogate"): "a?",
        format_call("run_action", action="long"): "characters omitted",
        format_call("run_action", action="other"): "run_action raised KeyError: 'other'",
        format_call("run_action", action="exit"): "raised SystemExit",
        format_call("run_action", action="loop"): "run_action timed out",
        format_call("wait_forever"): "wait_forever timed out",
        format_call("__import__", name_="os"): "There is no tool __import__. Tools: add, echo",
        format_call("add", left=1): "missing a required argument: 'right'",
        format_call("add", left=1, right="two"): "must be of type integer",
        format_call("echo", text="\ud800"): "could not be parsed",
        '<tool_call>\n{"name": "add", "arguments": {"left": }}\n</tool_call>': "could not be parsed",
        format_call("add", left=float("nan"), right=1): "could not be parsed",
        "<tool_call>": "could not be parsed",
    }
    (row,) = sample_episodes(
        make_policy(*expected_results),
        tools=[add, echo, run_action, wait_forever],
        tool_timeout=0.5,
        group_size=len(expected_results),
        max_tool_tokens=100,
    )
    for index, (episode, expected) in enumerate(
        zip(row["responses"], expected_results.values(), strict=True)
    ):
        _, result, answer = episode
        assert result["role"] == "tool"
        assert expected in answer["content"] == result["content"]
        assert index < 4 or json.loads(result["content"]).keys() == {"error"}
    assert stopped.wait(5)


def test_waiting_episode_blocks_no_other(sample_episodes, monkeypatch):
    monkeypatch.setattr(episode_runner, "_WAIT_BUDGET_SECONDS", 0.01)
    released = threading.Event()

    def wait_for_release() -> bool:
        """Wait."""
        return released.wait(20)

    def play_turn(context, _):
        if "blocked" in context:
            return "Done." if list_results(context) else format_call("wait_for_release")
        if len(list_results(context)) == 3:
            released.set()
            return "Done."
        return format_call("add", left=1, right=1)

    rows = sample_episodes(play_turn, ["blocked", "free"], tools=[wait_for_release, add])
    assert rows[0]["responses"][0][1]["content"] == "True"


def test_each_episode_has_its_own_environment_on_one_thread(sample_episodes):
    class StoredCounter(Counter):
        def __init__(self):
            self._connection = sqlite3.connect(":memory:")

        async def get_reward(self):
            return super().get_reward()

        def increment(self, amount: int) -> int:
            """Increase the counter.

            Args:
                amount: The increase.
            """
            return super().increment(self._connection.execute("SELECT ?", [amount]).fetchone()[0])

    def read_targets(environments, prompts):
        assert prompts[0] == [tiny.make_user_message("Go. Count to 2.")]
        return [environment.target for environment in environments]

    options = {"environment": StoredCounter, "reward": read_targets, "reward_weights": [10], "group_size": 2}
    rows = sample_episodes(increment_twice, COUNTER_ROWS, **options)
    assert [row["scores"] for row in rows] == [[21, 21], [30, 30]]
    assert rows[1]["prompt"] == [tiny.make_user_message("Go. Count to 3.")]
    assert [message["content"] for message in rows[1]["responses"][1]] == ["", "1", "", "2", "Done."]


def test_observation_may_be_the_whole_prompt(sample_episodes):
    rows = [{"prompt": [tiny.make_user_message("")], "target": 2}]
    (row,) = sample_episodes(increment_twice, rows, environment=Counter)
    assert (row["prompt"], row["scores"]) == ([tiny.make_user_message(" Count to 2.")], [1])


def test_last_turn_acts_on_the_environment_and_ends_the_episode(sample_episodes):
    (row,) = sample_episodes(increment_twice, COUNTER_ROWS[:1], environment=Counter, max_turns=2)
    assert [message["role"] for message in row["responses"][0]] == ["assistant", "tool", "assistant"]
    assert (row["scores"], row["cut"]) == ([1], [False])


def test_result_beyond_max_length_truncates_the_episode(sample_episodes):
    def repeat_call(*_):
        return format_call("echo", text="x" * 50)

    def count_tokens(completion_ids):
        return list(map(len, completion_ids))

    (row,) = sample_episodes(repeat_call, tools=echo, max_length=1500, reward=count_tokens)
    assert row["cut"] == [True]
    assert row["responses"][0][-1]["role"] == "assistant"
    assert 300 < row["scores"][0] < 1500


def test_global_random_numbers_in_reset_follow_the_seed(sample_episodes):
    class RandomCounter(Counter):
        def reset(self, **_):
            return super().reset(random.randrange(10**9))

    state = random.getstate()
    first, second, other = (
        sample_episodes(
            increment_twice, out=f"{index}.jsonl", environment=RandomCounter, group_size=3, seed=seed
        )
        for index, seed in enumerate([0, 0, 1])
    )
    assert first == second != other
    assert len({episode[0]["content"] for episode in first[0]["responses"]}) == 3
    assert random.getstate() == state


def test_environment_column_selects_the_environment(sample_episodes):
    class Empty:
        def reset(self):
            pass

    rows = [COUNTER_ROWS[0] | {"environment": name} for name in ("counter", "empty")]
    first, second = sample_episodes(increment_twice, rows, environment={"counter": Counter, "empty": Empty})
    assert (first["scores"], second["scores"], "tools" in second) == ([1], [None], False)


def test_tools_and_rewards_of_one_file_share_its_state(qwen_model, tmp_path, monkeypatch):
    path = tmp_path / "agent.py"
    path.write_text(
        'calls = []\ndef ping() -> str:\n    """Ping."""\n    calls.append(1)\n    return "pong"\n'
        "def count_calls(completions):\n    return [len(calls)] * len(completions)\n"
    )
    script_policies(monkeypatch, make_policy(format_call("ping")))
    data, out = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": "red"}]), tmp_path / "out.jsonl"
    options = f"--tools {path}:ping --reward {path}:count_calls"
    main(f"sample --model {qwen_model} --data {data} --out {out} {options}".split())
    (row,) = tiny.read_rows(out)
    assert (row["responses"][0][-1]["content"], row["scores"]) == ("pong", [1])


@pytest.mark.parametrize(
    ("turn", "group_size", "cause"),
    [(format_call("divide"), 1, "ZeroDivisionError"), (format_call("other"), 32, "no tool other")],
)
def test_run_stops_if_every_call_fails(sample_episodes, tmp_path, turn, group_size, cause):
    def divide() -> float:
        """Divide."""
        return 1 / 0

    with pytest.raises(EnvError, match=f"Every tool call .* failed .*{cause}"):
        sample_episodes(make_policy(*[turn] * group_size), tools=divide, group_size=group_size)
    assert not list(tmp_path.glob("out.jsonl*"))


def test_failed_reset_is_retried(sample_episodes):
    failures = [OSError("busy")] * 2

    class FlakyCounter(Counter):
        def reset(self, **row):
            if failures:
                raise failures.pop()
            return super().reset(**row)

    assert sample_episodes(increment_twice, COUNTER_ROWS[:1], environment=FlakyCounter)[0]["scores"] == [1]


def make_counter_type(**methods):
    return type("Custom", (Counter,), methods)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"tools": lambda text: text}, ConfigError, "cannot be a tool .*docstring"),
        ({"tools": [add, add]}, ConfigError, "2 tools are named add"),
        ({"tools": "add"}, ConfigError, "FILE.py:FUNCTION"),
        ({"max_turns": 3}, ConfigError, "used with --tools"),
        ({"environment": dict}, ConfigError, "no method reset"),
        ({"environment": Counter()}, ConfigError, "a class in Python"),
        ({"environment": add}, EnvError, "without arguments"),
        ({"environment": make_counter_type(close=lambda self: None)}, ConfigError, "underscore"),
        ({"environment": make_counter_type(reset=lambda self, level: None)}, DataError, "level"),
        ({"environment": make_counter_type(reset=lambda self: 1 / 0)}, EnvError, "ZeroDivisionError"),
        ({"environment": make_counter_type(reset=lambda self: "x" * 3000)}, EnvError, "--max-length"),
        ({"environment": make_counter_type(get_reward=lambda self: "1")}, RewardError, "returned '1'"),
        ({"environment": make_counter_type(get_reward=None), "best": True}, ConfigError, "get_reward"),
        ({"environment": {"counter": Counter}}, DataError, "column environment is None"),
    ],
)
def test_invalid_tools_are_reported(sample_episodes, options, error_type, message):
    with pytest.raises(error_type, match=message):
        sample_episodes(increment_twice, COUNTER_ROWS, **options)


def test_template_without_tools_is_rejected(model, tmp_path):
    with pytest.raises(DataError, match="--chat-template tools"):
        preferent.sample(model=model, data=[{"prompt": "red"}], tools=add, out=tmp_path / "out.jsonl")
