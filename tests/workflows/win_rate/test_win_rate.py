"""The `eval` command: win rates by an LLM judge, a reward and human annotators."""

import numpy as np
import pytest

import preferent
from preferent.common.statistics import estimate_length_controlled_win_rate
from preferent.data.reader import read_dataset
from preferent.errors import ConfigError, RunDirectoryError
from tests import tiny
from tests.mock_server import make_log_prob_completion
from tests.scripted_annotator import run_scripted_annotator

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.make_pairs(40, seed=5)]


def score_politeness(completions):
    return [float("please" in completion[0]["content"]) for completion in completions]


@pytest.fixture(scope="module")
def trained_model(model_of, tmp_path_factory):
    """A model that generates "please", fine-tuned on labels from the judge "big"."""
    out, rows = tmp_path_factory.mktemp("polite"), [row | {"labeller": "big"} for row in tiny.make_pairs(64)]
    preferent.sft(model=model_of("llama"), data=rows, lr=2e-2, epochs=10, eval_fraction=0, out=out)
    return out


@pytest.fixture
def evaluate(trained_model, model, tmp_path):
    def run_eval(out="eval", **options):
        defaults = {
            "model": trained_model,
            "baseline": model,
            "data": PROMPTS,
            "max_new_tokens": 6,
            "judge": score_politeness,
        }
        return preferent.eval(out=tmp_path / out, **defaults | options)

    return run_eval


@pytest.mark.plots
def test_win_by_training_judge_is_reported_with_caveat(evaluate, server):
    summary = evaluate(judge="big", server=server.address, harmless=True)
    metrics = summary["eval"]
    assert metrics["win_rate_interval"][0] > 0.7
    assert metrics["harmless_rate"] > 0.8 > 0.2 > metrics["harmless_rate_baseline"]
    assert summary["better"]
    assert "trained against this judge" in summary["verdict"]
    assert "winner: after" in (summary.directory / "report.html").read_text()
    assert len(read_dataset(summary.directory / "comparisons.jsonl")) == 40
    request_count = len(server.requests)
    assert evaluate(judge="big", server=server.address, harmless=True) == summary
    assert len(server.requests) == request_count
    assert not evaluate("other", judge="other", server=server.address)["trained_against_judge"]


def test_loss_and_tie_are_not_better(evaluate, trained_model, model):
    assert "which is a loss" in evaluate(model=model, baseline=trained_model)["verdict"]
    assert "could be chance" in evaluate("same", baseline=trained_model)["verdict"]


def test_position_biased_judge_gives_no_verdict(evaluate, server):
    server.handler = lambda request: make_log_prob_completion({"1": 0.9, "2": 0.1})
    summary = evaluate(judge="big", server=server.address)
    assert (summary["better"], summary["eval"]["win_rate"], summary["eval"]["same_slot"]) == (False, 0.5, 1)
    assert "judge is no better than chance" in summary["verdict"]


def test_training_judge_is_traced_through_reward_model(evaluate, train, server):
    reward = train("reward", "reward", data=[row | {"labeller": "big"} for row in tiny.make_pairs(8)])
    policy = train("reinforce", reward=reward, max_steps=1, max_new_tokens=2)
    assert evaluate(model=policy, judge="big", server=server.address)["trained_against_judge"]
    assert evaluate("second", model=policy, judge=reward)["trained_against_judge"]
    assert not evaluate("third", judge=reward)["trained_against_judge"]
    assert "big" not in (policy / "model" / "taught_by.json").read_text()
    with pytest.raises(ConfigError, match="no harmless rate"):
        evaluate("fourth", judge=reward, harmless=True)


def test_length_control_removes_length_bias_and_preserves_true_effect():
    rng = np.random.default_rng(0)
    log_length_ratios, prompts = rng.normal(0.7, 0.7, 2000), np.arange(2000)
    for true_logit, expected in ((0, 0.5), (1, 0.731)):
        wins = rng.random(2000) < 1 / (1 + np.exp(-true_logit - 2 * log_length_ratios))
        _, low, high = estimate_length_controlled_win_rate(wins, np.exp(log_length_ratios), prompts)
        assert low < expected < high < min(wins.mean(), low + 0.08)
    assert (
        estimate_length_controlled_win_rate(np.ones(50), np.exp(log_length_ratios[:50]), prompts[:50]).low
        > 0.7
    )
    assert (
        estimate_length_controlled_win_rate(
            np.ones(50), np.exp(np.abs(log_length_ratios[:50]) + 0.5), prompts[:50]
        ).low
        < 0.5
    )


def test_human_annotators_match_reward_function_with_same_preference(evaluate, tmp_path):
    with run_scripted_annotator(tmp_path / "eval" / "people.labels", lambda text: "please" in text):
        human_summary = evaluate(judge="people", harmless=True)
    assert human_summary["eval"] == evaluate("function", harmless=True)["eval"]


def test_eval_excludes_prompts_that_the_model_was_trained_on(evaluate):
    trained_prompts = [
        {"prompt": [tiny.make_user_message(row["prompt"][0]["content"] + "!")]} for row in tiny.make_pairs(30)
    ]
    summary = evaluate(data=trained_prompts + PROMPTS)
    assert summary["better"]
    assert summary["data"]["held_out"] == len(PROMPTS)
    assert "30 of 70 prompts are excluded" in summary["notes"][0]
    compared_prompts = [row["prompt"] for row in tiny.read_rows(summary.directory / "comparisons.jsonl")]
    assert compared_prompts == [row["prompt"] for row in PROMPTS]

    summary = evaluate("contaminated", data=trained_prompts)
    assert summary["eval"]["win_rate_interval"][0] > 0.5
    assert not summary["better"]
    assert "not held out" in summary["verdict"]


def test_finished_eval_raises_after_reward_function_changes(evaluate, tmp_path):
    path = tmp_path / "reward.py"
    path.write_text("def score(completions):\n    return [len(str(text)) for text in completions]\n")
    options = {"judge": f"{path}:score", "data": PROMPTS[:4]}
    assert evaluate(**options) == evaluate(**options)
    path.write_text(path.read_text().replace("[len", "[-len"))
    with pytest.raises(RunDirectoryError, match="the code of --judge changed"):
        evaluate(**options)


def test_win_by_collapsed_model_is_not_better(evaluate, train):
    collapsed = train(
        "sft", data=[{"prompt": "red", "completion": "please" + " today" * 30}], lr=3e-2, epochs=40
    )

    def count_today(completions):
        return [completion[0]["content"].count("today") for completion in completions]

    summary = evaluate(model=collapsed, judge=count_today, max_new_tokens=16)
    assert summary["eval"]["win_rate_interval"][0] > 0.5
    assert summary["verdict"].startswith("Not shown to be better: the model has collapsed")


def test_eval_passes_columns_to_the_reward_and_keeps_truncation_flags(evaluate):
    received_values = []

    def record_column(completions, chosen):
        received_values.extend(chosen)
        return [0.0] * len(completions)

    summary = evaluate(
        data=[row | {"chosen": 7} for row in PROMPTS[:4]], judge=record_column, max_new_tokens=1
    )
    assert received_values == [7] * 8
    assert all(example.truncated for example in read_dataset(summary.directory / "comparisons.jsonl"))
