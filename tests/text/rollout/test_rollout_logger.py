import signal
from dataclasses import replace

import numpy as np
import pytest

from preferent.data.records import Example
from preferent.errors import Interrupted
from preferent.text.rollout import completion_log
from preferent.text.rollout.completion_log import CompletionLog
from preferent.text.rollout.diagnostics import diagnose_training
from preferent.text.rollout.trajectory import RolloutGroup, Trajectory
from tests import tiny

OPTIONS = {
    "data": [{"prompt": word} for word in tiny.WORDS],
    "batch_size": 2,
    "group_size": 2,
    "max_new_tokens": 3,
}
HEALTHY_METRICS = {"reward": 0.5, "reward_std": 0.3, "entropy": 2.0, "length": 50, "cut_share": 0.1}


def make_group(text, size=2):
    message = tiny.make_assistant_message(text)
    trajectory = Trajectory(
        np.ones(1, np.int32), np.ones(1, bool), np.zeros(1), 0.0, text, (message,), "stop", 0
    )
    return RolloutGroup(
        Example(prompt="red"), np.ones(1, np.int32), [trajectory] * size, {"reward": np.ones(size)}
    )


def test_resumed_run_logs_each_completion_once_with_each_reward(train, stop_after, tmp_path):
    def count_tokens(completion_ids):
        return list(map(len, completion_ids))

    options = OPTIONS | {"reward": [tiny.score_lowercase_fraction, count_tokens], "max_steps": 4}
    stop_after(1, signal.SIGTERM)
    with pytest.raises(Interrupted):
        train("grpo", **options)
    with (tmp_path / "run" / "completions.jsonl").open("a") as file:  # What a kill in step 4 leaves
        file.write('{"step": 3, "completion": "after the checkpoint"}\n{"step": 4, "compl')
    run = train("grpo", **options)
    rows = tiny.read_rows(run / "completions.jsonl")
    assert rows == tiny.read_rows(train("grpo", "uninterrupted", **options) / "completions.jsonl")
    assert [row["step"] for row in rows] == np.repeat([1, 2, 3, 4], 4).tolist()
    assert np.reshape([row["reward"] for row in rows], (4, 4)).mean(1) == pytest.approx(
        tiny.read_metric(run, "reward")
    )
    for row in rows:
        assert [row["reward/score_lowercase_fraction"]] == tiny.score_lowercase_fraction([row["completion"]])
        assert row["reward/count_tokens"] == row["length"]


@pytest.mark.parametrize("steps_per_rollout", [1, 3])
def test_file_size_is_bounded_and_steps_span_run(tmp_path, monkeypatch, steps_per_rollout):
    monkeypatch.setattr(completion_log, "MAX_FILE_BYTES", 32_000)
    log, path = CompletionLog(tmp_path, steps_per_rollout), tmp_path / "completions.jsonl"
    steps = range(1, 400 * steps_per_rollout, steps_per_rollout)
    for step in steps:
        log.append(step, [make_group("x" * 50)] * 10)
        assert path.stat().st_size <= 32_000
    logged_steps, row_counts = np.unique([row["step"] for row in tiny.read_rows(path)], return_counts=True)
    assert (logged_steps[0], logged_steps[-1]) == (1, steps[-1])
    assert np.diff(logged_steps).max() <= steps[-1] / 10
    assert not (row_counts % 2).any()  # Whole groups


def test_long_text_is_shortened_and_any_text_round_trips(tmp_path):
    image_prompt = [{"role": "user", "content": [{"type": "image", "path": "/tmp/removed.png"}]}]
    groups = [
        make_group("a" * 10**6 + "z", 1),
        replace(make_group("\ud800\n\u2028", 1), example=Example(prompt=image_prompt)),
    ]
    CompletionLog(tmp_path, 1).append(1, groups)
    long_row, unusual_row = tiny.read_rows(tmp_path / "completions.jsonl")
    assert len(long_row["completion"]) < 8100 and long_row["completion"].endswith("z")
    assert unusual_row["completion"] == "\ud800\n\u2028"
    assert unusual_row["prompt"][0]["content"] == [{"type": "text", "text": "[image]"}]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"entropy": 0.8, "length": 100, "cut_share": 0.2, "equal_groups": 0.8}, set()),
        ({"equal_groups": 1.0}, {"signal"}),
        ({"reward_std": 0.0}, {"signal"}),
        ({"reward_std": 0.0, "teacher_kl": 0.3}, set()),
        ({"entropy": 0.1}, {"entropy"}),
        ({"length": 200}, {"length"}),
        ({"length": 80, "cut_share": 0.6}, {"length"}),
    ],
)
def test_diagnosis_names_only_the_failure_that_occurred(changes, expected):
    history = [HEALTHY_METRICS | (changes if step > 10 else {}) | {"step": step} for step in range(1, 21)]
    assert diagnose_training(history).keys() == expected
    assert not diagnose_training(history[:11])  # One rollout is no trend.


def test_constant_reward_is_reported_once_during_run_and_in_summary(train, capsys):
    run = train("grpo", reward=lambda completions: [0.35] * len(completions), max_steps=7, **OPTIONS)
    assert capsys.readouterr().err.count("No learning signal in steps 1 to 5") == 1
    assert any("No learning signal in steps 3 to 7" in note for note in tiny.read_summary(run)["notes"])
