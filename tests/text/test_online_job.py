import json
import signal
from math import inf

import numpy as np
import pytest

import preferent
from preferent.data.reader import read_dataset
from preferent.errors import ConfigError, Interrupted, RewardError, TrainingError
from preferent.optim.mixed_precision_adamw import MixedPrecisionAdamW
from preferent.text.generation.completion_builder import CompletionBuilder
from tests import tiny
from tests.tiny import assert_same_run, read_metric, read_summary, score_lowercase_fraction

METHODS = ["grpo", "ppo", "reinforce"]
PROMPTS = [
    {"prompt": row["prompt"][0]["content"], "number": index} for index, row in enumerate(tiny.make_pairs(60))
]


@pytest.fixture
def run_online_job(train):
    defaults = {
        "data": PROMPTS,
        "reward": score_lowercase_fraction,
        "max_new_tokens": 6,
        "max_steps": 3,
        "batch_size": 4,
        "group_size": 4,
    }
    return lambda command, out="run", **options: train(command, out, **defaults | options)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("grpo", {}),
        ("grpo", {"advantage": "leave-one-out", "updates": 2, "beta": 0.01, "lora_rank": 8, "lr": 1e-2}),
        ("ppo", {"beta": 0.01, "precision": "bf16"}),
        ("ppo", {"surrogate": "penalty", "updates": 2}),
        ("reinforce", {"beta": 0.005}),
    ],
)
def test_training_increases_held_out_reward(run_online_job, command, options):
    summary = read_summary(run_online_job(command, max_steps=30, batch_size=8, eval_fraction=0.2, **options))
    assert summary["better"], summary["verdict"]
    assert summary["eval"]["reward"] > summary["eval"]["reward_before"] + 0.05
    assert summary["eval"]["kl"] > 0
    assert len(summary["examples"]) == 6


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2", "bloom"])
@pytest.mark.parametrize("command", METHODS)
def test_kl_starts_at_zero_and_metrics_are_independent_of_token_budget(
    run_online_job, model_of, command, architecture
):
    options = {"model": model_of(architecture), "beta": 0.1, "temperature": 0.6, "max_steps": 2}
    unsplit, split = (
        run_online_job(command, "unsplit", **options),
        run_online_job(command, "split", token_budget=1, **options),
    )
    assert read_metric(unsplit, "kl")[0] == 0 != read_metric(unsplit, "kl")[1]
    for name in ("loss", "grad_norm", "kl"):
        assert read_metric(split, name) == pytest.approx(read_metric(unsplit, name), rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("grpo", {"updates": 2, "resample": 1}),
        (
            "ppo",
            {
                "updates": 3,
                "target_kl": 0.01,
                "surrogate": "penalty",
                "pretrain_data": [{"text": "red cat"}] * 3,
            },
        ),
        ("reinforce", {}),
    ],
)
def test_resumed_run_equals_uninterrupted_run(run_online_job, stop_after, command, options, lora_rank):
    updates = options.get("updates", 1)
    options |= {"max_steps": 3 * updates, "beta": 0.1, "lora_rank": lora_rank, "precision": "bf16"}
    stop_after(updates, signal.SIGTERM)  # The run stops after its second rollout.
    with pytest.raises(Interrupted):
        run_online_job(command, **options)
    assert_same_run(run_online_job(command, **options), run_online_job(command, "uninterrupted", **options))


def test_grpo_skips_or_resamples_constant_reward_groups(run_online_job, monkeypatch):
    def score_odd_rows(completions, number):
        return [
            score if index % 2 else 0.0
            for score, index in zip(score_lowercase_fraction(completions), number, strict=True)
        ]

    skipping = run_online_job("grpo", "skipping", reward=score_odd_rows)
    resampled = run_online_job("grpo", "resampled", reward=score_odd_rows, resample=9)
    assert sum(read_metric(resampled, "equal_groups")) == 0 < sum(read_metric(skipping, "equal_groups"))
    with monkeypatch.context() as patch:
        patch.setattr("preferent.text.grpo.GRPO.has_gradient", lambda *_: True)
        unskipped = run_online_job("grpo", "unskipped", reward=score_odd_rows)
    assert read_metric(skipping, "grad_norm") == pytest.approx(read_metric(unskipped, "grad_norm"), rel=1e-3)
    monkeypatch.setattr(MixedPrecisionAdamW, "backward", None)
    assert read_metric(
        run_online_job("grpo", reward=lambda completions: [0.35] * len(completions)), "grad_norm"
    ) == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("command", METHODS)
def test_unscored_completion_is_excluded_from_reward_and_baseline(run_online_job, command):
    run = run_online_job(
        command,
        reward=lambda completions: [None if index % 4 == 1 else 1 for index in range(len(completions))],
    )
    assert read_metric(run, "reward") == [1, 1, 1]
    assert command != "grpo" or read_metric(run, "grad_norm") == [0, 0, 0]


@pytest.mark.parametrize(
    ("invalid_reward", "message"),
    [
        (
            lambda texts: [1 / int(text != texts[-1]) for text in texts],
            "raised ZeroDivisionError",
        ),
        (lambda texts: [0.0], "returned 1 values instead of 16"),
        (lambda texts: [inf] * len(texts), "returned inf"),
        (lambda texts: ["good"] * len(texts), "returned 'good'"),
    ],
)
def test_invalid_reward_stops_run_after_checkpoint(run_online_job, tmp_path, invalid_reward, message):
    calls = []

    def score_lowercase_fraction(completions):
        calls.append(completions)
        return tiny.score_lowercase_fraction(completions) if len(calls) < 3 else invalid_reward(completions)

    with pytest.raises(RewardError, match=f"The reward score_lowercase_fraction {message}") as error:
        run_online_job("grpo", reward=score_lowercase_fraction)
    assert repr(calls[2][0]) in str(error.value)
    assert (tmp_path / "run" / "checkpoint.safetensors").exists()
    assert_same_run(run_online_job("grpo"), run_online_job("grpo", "uninterrupted"))


def test_reward_function_from_file_receives_trl_arguments_and_is_logged(run_online_job, tmp_path):
    (tmp_path / "user_rewards.py").write_text(
        "def row(prompts, completions, completion_ids, number, **kwargs):\n"
        "    assert prompts[0][0]['role'] == 'user' and completions[0][0]['role'] == 'assistant'\n"
        "    return number\n"
    )
    data = [{"prompt": [tiny.make_user_message("red")], "number": 3}]
    run = run_online_job(
        "grpo",
        data=data,
        reward=[f"{tmp_path}/user_rewards.py:row", lambda prompts: [1] * len(prompts)],
        reward_weights=(2, -1),
    )
    assert [read_metric(run, name)[0] for name in ("reward", "reward/row", "reward/<lambda>")] == [5, 3, 1]


def test_classifier_reward_selects_class_by_label_name(tmp_path, model):
    def compute_scores(classes, **options):
        directory = tiny.save_model(tmp_path / "-".join(classes), "bert", classes=classes)
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}{options}.jsonl"
        preferent.sample(
            model=model,
            data=PROMPTS[:2],
            reward=directory,
            out=out,
            max_new_tokens=4,
            precision="fp32",
            **options,
        )
        return np.array([row["scores"] for row in tiny.read_rows(out)])

    positive_scores = compute_scores(["NEGATIVE", "POSITIVE"])
    np.testing.assert_allclose(compute_scores(["POSITIVE", "NEGATIVE"]), 1 - positive_scores, atol=1e-6)
    np.testing.assert_allclose(compute_scores(["spam", "ham"], label="ham"), positive_scores, atol=1e-6)
    with pytest.raises(ConfigError, match="LABEL_0, LABEL_1"):
        compute_scores(["LABEL_0", "LABEL_1"])


def test_ppo_enables_kl_penalty_for_reward_model(run_online_job, train):
    run = run_online_job("ppo", reward=train("reward", "reward"), lr=0, max_steps=1)
    assert json.loads((run / "config.json").read_text())["beta"] == 0.02


def test_reward_model_score_subtracts_mean_score(run_online_job, train):
    reward = train("reward", "reward")
    run = run_online_job("ppo", reward=reward, lr=0)
    config = reward / "model" / "config.json"
    stored = json.loads(config.read_text())
    config.write_text(json.dumps(stored | {"mean_score": stored["mean_score"] + 1}))
    assert read_metric(run_online_job("ppo", "shifted", reward=reward, lr=0), "reward") == pytest.approx(
        np.array(read_metric(run, "reward")) - 1, abs=1e-5
    )


def test_log_prob_mismatch_between_sampler_and_trainer_raises(run_online_job, monkeypatch):
    build = CompletionBuilder.build

    def build_with_wrong_log_probs(*arguments):
        completion = build(*arguments)
        return completion._replace(log_probs=2 * completion.log_probs)

    monkeypatch.setattr(CompletionBuilder, "build", build_with_wrong_log_probs)
    with pytest.raises(TrainingError, match="Sampler and trainer log-probs differ"):
        run_online_job("grpo")


def test_truncated_completions_cause_warning_and_receive_penalty(run_online_job, capsys):
    options = {"max_new_tokens": 1, "top_k": 1, "eval_fraction": 0.1}
    run = run_online_job(
        "reinforce", reward=lambda completions: [0] * len(completions), cut_penalty=2, **options
    )
    assert "All completions were truncated at the token limit" in capsys.readouterr().err
    assert any("raise --max-new-tokens" in note for note in read_summary(run)["notes"])
    assert read_metric(run, "value_loss")[0] == pytest.approx(2)


@pytest.mark.plots
def test_report_plots_reward_against_kl(run_online_job):
    page = (run_online_job("grpo", beta=0.1, eval_fraction=0.1) / "report.html").read_text()
    for title in ("reward against KL", "length", "entropy", "fraction truncated"):
        assert f"<figcaption>{title}</figcaption>" in page


def test_sample_output_reads_as_rankings_or_with_best_as_demonstrations(model, tmp_path):
    options = {
        "model": model,
        "data": PROMPTS[:5],
        "reward": score_lowercase_fraction,
        "group_size": 6,
        "max_new_tokens": 8,
    }
    all_path, best_path = (
        preferent.sample(out=tmp_path / f"{best}.jsonl", best=best, **options) for best in (False, True)
    )
    for group, best_row in zip(tiny.read_rows(all_path), tiny.read_rows(best_path), strict=True):
        assert best_row["completion"] == group["responses"][np.argmax(group["scores"])]
        assert best_row["number"] == group["number"]
    assert (read_dataset(all_path).kind, read_dataset(best_path).kind) == ("comparisons", "demonstrations")
