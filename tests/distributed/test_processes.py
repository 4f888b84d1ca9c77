import signal
import subprocess
import sys
import time

import pytest
import torch

import preferent
from preferent.optim import gradient_buffer
from preferent.runs.checkpoint import find_checkpoint
from preferent.text.evaluation import policy_comparison
from tests import launched, tiny
from tests.out_of_memory import limit_pass_tokens

REWARD = """
import json, os, signal, time

def length(completions):
    return [len(str(text)) for text in completions]

def flaky(completions, calls=[]):
    calls.append(1)
    assert len(calls) < 2 or os.environ["RANK"] == "0", "the disk is gone"
    return length(completions)

def recorded(completions, prompts, log_extra):
    with open(f"{__file__}.calls", "a") as file:
        file.write(json.dumps([os.environ.get("RANK"), len(completions)]) + "\\n")
    log_extra("words", [len(str(prompt).split()) for prompt in prompts])
    return length(completions)

def hanging(completions, trainer_state):
    if trainer_state.global_step == 1 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    return length(completions)
"""


@pytest.fixture
def options(model, tmp_path):
    """Options by command. The last batch has one row, so one rank gets no micro-batch."""
    (tmp_path / "mine.py").write_text(REWARD)
    shared = {"model": model, "batch_size": 8, "lr": 3e-3, "precision": "fp32", "eval_fraction": 0.15}
    shared |= {"data": tiny.make_pairs(20), "token_budget": 150}
    online = {"reward": f"{tmp_path}/mine.py:length", "max_new_tokens": 6, "max_steps": 3, "beta": 0.1}
    return (
        dict.fromkeys(("sft", "reward", "dpo"), shared)
        | {"kto": shared | {"data": tiny.make_rated_rows(20)}}
        | dict.fromkeys(("grpo", "ppo", "reinforce"), shared | online | {"lr": 1e-4, "stop": ["e"]})
    )


def assert_matches_single_process(runs, command, options, tolerance=2e-4):
    expected_run = getattr(preferent, command)(
        **options | {"out": f"{runs[0]}-single", "shard": False}
    ).directory
    expected_weights, expected_summary = tiny.load_weights(expected_run), tiny.read_summary(expected_run)
    for run in runs:
        for name in ("loss", "grad_norm"):
            expected_values = tiny.read_metric(expected_run, name)
            assert tiny.read_metric(run, name) == pytest.approx(expected_values, rel=tolerance, abs=1e-6), run
        if options["precision"] != "fp32":
            continue
        # Adam takes a full step on a gradient that is only rounding error, so a few weights differ.
        weights, summary = tiny.load_weights(run), tiny.read_summary(run)
        differences = [(weights[name] - weight).abs().flatten() for name, weight in expected_weights.items()]
        assert torch.cat(differences).mean() < options["lr"] / 100
        expected_metrics = {
            key: value for key, value in expected_summary["eval"].items() if "interval" not in key
        }
        metrics = {key: summary["eval"][key] for key in expected_metrics}
        assert metrics == pytest.approx(expected_metrics, rel=5e-3, abs=1e-3), run
        assert summary["verdict"] == expected_summary["verdict"]


def run_and_compare(jobs, directory, variants):
    """Run each job on two ranks with the further options of each variant, and once in this process."""
    runs = [[directory / f"{index}-{name}" for name in variants] for index in range(len(jobs))]
    results = launched.run_on_two_ranks(
        [
            (command, options | variant | {"out": run})
            for (command, options), job_runs in zip(jobs, runs, strict=True)
            for run, variant in zip(job_runs, variants.values(), strict=True)
        ],
        directory,
    )
    for (command, options), job_runs in zip(jobs, runs, strict=True):
        assert all(tiny.read_summary(run)["processes"] == 2 for run in job_runs)
        assert_matches_single_process(
            job_runs, command, options, 2e-4 if options["precision"] == "fp32" else 0.1
        )
    return results.output


@pytest.fixture(autouse=True)
def _use_small_sizes(monkeypatch):
    monkeypatch.setattr(policy_comparison, "EXAMPLE_TOKENS", 8)
    monkeypatch.setattr(policy_comparison, "REFERENCE_SAMPLE_TOKENS", 4)
    monkeypatch.setattr(gradient_buffer, "MIN_BUCKET_SIZE", 4096)


@pytest.mark.parametrize("commands", [("sft", "reward", "dpo", "kto"), ("grpo", "ppo", "reinforce")])
def test_two_ranks_match_single_process(options, commands, tmp_path):
    jobs = [(command, options[command]) for command in commands]
    output = run_and_compare(jobs, tmp_path, {"replicated": {}, "sharded": {"shard": True}})
    assert "will not overlap" not in output


@launched.requires_fsdp_reset
@pytest.mark.parametrize(("command", "in_backward"), [("kto", False), ("ppo", True)])
def test_out_of_memory_on_one_rank_is_retried_on_all(options, command, in_backward, tmp_path):
    """Both methods run collectives within a step. Rank 0 is in its last backward pass when rank 1 fails."""

    def limit_memory(patch):
        limit_pass_tokens(patch, 64, in_backward, rank="1")

    job_options = options[command] | {"eval_fraction": 0, "max_steps": 2}
    variants = {
        name: {"shard": name == "sharded", "apply_patches": limit_memory}
        for name in ("replicated", "sharded")
    }
    assert run_and_compare([(command, job_options)], tmp_path, variants).count("Repeating the step") >= 2


def test_sharding_supports_tied_lora_unpacked_and_encoder_models(options, model_of, tmp_path):
    overrides = [
        ("dpo", {"model": model_of("qwen3"), "activation_checkpointing": True}),
        ("grpo", {"lora_rank": 2}),
        ("sft", {"lora_rank": 2, "precision": "bf16"}),
        ("reward", {"lora_rank": 2}),
        ("ppo", {"model": model_of("bloom")}),
        ("sft", {"model": model_of("bloom")}),
        ("sft", {"model": model_of("mixtral")}),
        ("reward", {"model": model_of("bert")}),
    ]
    jobs = [(name, options[name] | job_options) for name, job_options in overrides]
    run_and_compare(jobs, tmp_path, {"sharded": {"shard": True}})


def test_checkpoint_resumes_at_other_world_size(options, stop_after, tmp_path):
    cases = {
        f"{command}-{precision}-{shard}": (
            command,
            options[command] | extra_options | {"precision": precision},
        )
        for command, precision, shard in [
            ("dpo", "fp32", False),
            ("ppo", "fp32", True),
            ("sft", "bf16", True),
        ]
        for extra_options in [{"max_steps": 4, "shard": shard}]
    }
    jobs = []
    for name, (command, job_options) in cases.items():
        stop_after(1)
        with pytest.raises(KeyboardInterrupt):
            getattr(preferent, command)(**job_options | {"shard": False}, out=tmp_path / f"{name}-more")
        jobs += [
            (command, job_options | {"out": tmp_path / f"{name}-more"}),
            (command, job_options | {"out": tmp_path / f"{name}-fewer", "signal_at": (1, 1, signal.SIGINT)}),
        ]
    launched.run_on_two_ranks(jobs, tmp_path)
    for name, (command, job_options) in cases.items():
        assert len(tiny.read_metric(tmp_path / f"{name}-fewer")) == 2
        getattr(preferent, command)(**job_options | {"shard": False}, out=tmp_path / f"{name}-fewer")
        runs = [tmp_path / f"{name}-more", tmp_path / f"{name}-fewer"]
        assert_matches_single_process(
            runs, command, job_options, 2e-4 if job_options["precision"] == "fp32" else 0.02
        )
        # Each format has replaced the other.
        latest_name = "checkpoint-4" if job_options["shard"] else "checkpoint.safetensors"
        names = [path.name for run in runs for path in run.glob("checkpoint*")]
        assert names == [latest_name, "checkpoint.safetensors"]


def test_reward_error_on_one_rank_stops_all_after_checkpoint(options, tmp_path):
    job_options = options["grpo"] | {
        "reward": f"{tmp_path}/mine.py:flaky",
        "shard": True,
        "out": tmp_path / "run",
    }
    results = launched.run_on_two_ranks([("grpo", job_options)], tmp_path, check=False)
    assert all(results.exit_codes) and "the disk is gone" in results.output
    assert find_checkpoint(tmp_path / "run").name == "checkpoint-1"


def test_ranks_score_each_completion_once_and_wait_without_timeout(options, server, tmp_path):
    handler, delays = server.handler, [6]

    def respond_slowly(request):
        time.sleep(delays.pop() if delays else 0)
        return handler(request)

    server.handler = respond_slowly
    sample = {name: options["grpo"][name] for name in ("model", "precision", "max_new_tokens")}
    sample |= {"data": tiny.make_pairs(5), "group_size": 3, "reward": f"{tmp_path}/mine.py:recorded"}
    grpo = options["grpo"] | {"eval_fraction": 0, "batch_size": 2, "group_size": 2, "shard": True}
    judged = {"reward": "judge:mock", "server": server.address, "allow_untrusted_judge": True}
    kto = options["kto"] | {"max_steps": 2, "save_every": 1, "eval_fraction": 0}
    jobs = [
        ("sample", sample | {"out": tmp_path / "two.jsonl"}),
        ("grpo", grpo | {"reward": f"{tmp_path}/mine.py:hanging", "out": tmp_path / "hung"}),
        ("kto", kto | {"collective_timeout": 3, "out": tmp_path / "slow-save"}),
        ("grpo", grpo | judged | {"max_steps": 1, "out": tmp_path / "slow-server"}),
    ]
    output = launched.run_on_two_ranks(jobs, tmp_path).output
    assert sorted(tiny.read_rows(tmp_path / "mine.py.calls")) == [["0", 9], ["1", 6]]
    one_process = preferent.sample(out=tmp_path / "one.jsonl", **sample)
    assert tiny.read_rows(tmp_path / "two.jsonl") == tiny.read_rows(one_process)
    assert output.count("the reward hanging, which had not returned. Saved at step 1.") == 2
    assert find_checkpoint(tmp_path / "hung").name == "checkpoint-1"
    assert [tiny.read_summary(tmp_path / name)["steps"] for name in ("slow-save", "slow-server")] == [2, 1]


def test_killed_rank_terminates_other_rank(options, tmp_path):
    """No launcher sees both processes, so the surviving rank must detect the failure itself."""
    completed, killed = (options["dpo"] | {"out": tmp_path / name} for name in ("whole", "killed"))
    jobs = [("dpo", completed), ("dpo", killed | {"signal_at": (1, 1, signal.SIGKILL)})]
    assert launched.run_on_two_ranks(jobs, tmp_path, check=False).exit_codes == [1, -signal.SIGKILL]
    assert_matches_single_process([tmp_path / "whole"], "dpo", completed)
    assert tiny.read_metric(tmp_path / "killed", "step")[:1] == [1]  # The kill hit a running job.
    assert not (tmp_path / "killed" / "summary.json").exists()


def test_accelerate_launches_shell_command(model, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.make_pairs(20))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--use_fsdp", "--num_processes=2"]
    launcher += [f"--main_process_port={launched.find_free_port()}", "-m", "preferent"]
    command = ["dpo", "--model", model, "--data", data, "--out", tmp_path / "run", "--eval-fraction=0"]
    result = subprocess.run([*launcher, *command], check=True, timeout=280, capture_output=True, text=True)
    assert tiny.read_summary(tmp_path / "run")["processes"] == 2
    assert result.stderr.count("sharded across 2 processes") == result.stdout.count("Not shown") == 1
