import errno
import gc
import json
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

import preferent
from preferent.distributed import device
from preferent.errors import Interrupted, ModelError, RunDirectoryError, TrainingError
from preferent.runs.run_directory import RunDirectory
from preferent.text.dpo import DPO
from preferent.text.evaluation import policy_comparison
from tests import tiny
from tests.tiny import assert_same_run, read_metric


def start_child_process(function):
    # In the child, a garbage collection would copy every page of this process.
    child = multiprocessing.get_context("fork").Process(target=lambda: gc.freeze() or function())
    child.start()
    return child


@pytest.mark.parametrize(
    ("lora_rank", "precision", "signal_number"), [(0, "bf16", signal.SIGINT), (4, "fp32", signal.SIGTERM)]
)
@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "kto"])
def test_signal_in_mid_epoch_resumes_to_same_weights(
    train, stop_after, command, lora_rank, precision, signal_number
):
    options = {"epochs": 2, "lora_rank": lora_rank, "precision": precision}
    stop_after(3, signal_number)
    with pytest.raises(Interrupted, match="Saved at step 4"):
        train(command, **options)
    assert_same_run(train(command, **options), train(command, "uninterrupted", **options))


def test_kill_at_each_fsync_resumes_to_same_weights(train, tmp_path, monkeypatch):
    """Every write calls fsync, and a copy of the directory at that call is what a kill there would leave."""
    monkeypatch.setattr(policy_comparison, "EXAMPLE_TOKENS", 2)
    monkeypatch.setattr(policy_comparison, "REFERENCE_SAMPLE_TOKENS", 2)
    options = {"max_steps": 2, "save_every": 1, "eval_fraction": 0.1}
    copy_names, lock = {}, threading.Lock()

    def copy_run_directory(_):
        with lock:
            paths = sorted((tmp_path / "run").rglob("*"))
            state = *paths, *(path.read_bytes() for path in paths if path.name == "metrics.jsonl")
            if state not in copy_names:
                copy_names[state] = name = f"copy-{len(copy_names)}"
                with suppress(shutil.Error):  # The other thread has renamed a staged file.
                    shutil.copytree(tmp_path / "run", tmp_path / name)

    monkeypatch.setattr(os, "fsync", copy_run_directory)
    uninterrupted = train("dpo", **options)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert len(copy_names) > 12
    for name in copy_names.values():
        assert_same_run(train("dpo", name, **options), uninterrupted)


def test_kill_at_arbitrary_time_resumes_to_same_weights(train, tmp_path):
    options = {"max_steps": 30, "save_every": 2, "batch_size": 2}
    metrics_path = tmp_path / "run/metrics.jsonl"
    for step, delay_seconds in ((1, 0.0), (4, 0.002), (9, 0.005), (12, 0.011), (17, 0.003)):
        child = start_child_process(lambda: train("dpo", **options))
        while child.is_alive() and (
            not metrics_path.exists() or metrics_path.read_bytes().count(b"\n") < step
        ):
            time.sleep(0.001)
        time.sleep(delay_seconds)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert not (tmp_path / "run/summary.json").exists()
    assert_same_run(train("dpo", **options), train("dpo", "uninterrupted", **options))


@pytest.mark.parametrize("max_file_bytes", [100, 100_000])
def test_full_disk_preserves_checkpoint(train, stop_after, tmp_path, max_file_bytes):
    stop_after(1)
    with pytest.raises(Interrupted):
        train("dpo", epochs=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    log_metrics = RunDirectory.log_metrics

    def limit_file_size_and_log(run, metrics, durable):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
        log_metrics(run, metrics, durable)

    def train_until_disk_is_full():
        RunDirectory.log_metrics = limit_file_size_and_log
        try:
            train("dpo", epochs=2)
        except OSError as error:
            os._exit(error.errno)

    child = start_child_process(train_until_disk_is_full)
    child.join()
    assert child.exitcode in (errno.ENOSPC, errno.EFBIG)
    assert not list((tmp_path / "run").glob(".partial*"))
    assert_same_run(train("dpo", epochs=2), train("dpo", "uninterrupted", epochs=2))


def test_model_is_saved_before_evaluation(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DPO, "evaluate_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("dpo", eval_fraction=0.2)
    assert tiny.load_weights(tmp_path / "run")
    monkeypatch.setattr(DPO, "losses", None)
    assert "accuracy" in json.loads((train("dpo", eval_fraction=0.2) / "summary.json").read_text())["eval"]


@pytest.mark.parametrize(
    ("command", "change", "message"),
    [
        ("dpo", {"lr": 1e-4}, "--lr was 0.003 and is now 0.0001"),
        ("dpo", {"data": tiny.make_pairs(20, seed=1)}, "--data has other content"),
        ("dpo", {"max_steps": 1}, "gave 3 steps and now give 1"),
        ("sft", {}, "holds a dpo run"),
    ],
)
def test_resume_with_other_settings_raises_and_changes_no_file(train, command, change, message):
    run = train("dpo")
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}
    with pytest.raises(RunDirectoryError, match=message):
        train(command, **change)
    train("dpo", token_budget=64, save_every=2)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("has_bf16", [False, True])
def test_automatic_precision_resumes_on_other_device(train, model, stop_after, monkeypatch, has_bf16):
    options = {"precision": "auto", "schedule": "constant", "lr": 1e-9}
    monkeypatch.setattr(device, "_supports_bf16", lambda _: has_bf16)
    stop_after(1)
    with pytest.raises(Interrupted):
        train("dpo", **options)
    with pytest.raises(RunDirectoryError, match="--precision was"):
        train("dpo", **options | {"precision": "fp32" if has_bf16 else "bf16"})
    monkeypatch.setattr(device, "_supports_bf16", lambda _: not has_bf16)
    run = train("dpo", **options)
    # At this learning rate, only a stale reference gives a margin, and only rounding changes a weight.
    assert read_metric(run, "margin")[-1] == pytest.approx(0, abs=2e-5)
    initial_weights = load_file(model / "model.safetensors")
    torch.testing.assert_close(tiny.load_weights(run), initial_weights, rtol=0, atol=2e-7)


def test_resume_raises_when_model_weights_changed(train, tmp_path):
    train("sft", model=tiny.save_model(tmp_path / "start"))
    with pytest.raises(RunDirectoryError, match="--model has other content"):
        train("sft", model=tiny.save_model(tmp_path / "start", initializer_range=0.1))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a tiny model into a Hub cache, as the newest commit of a name."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add_commit(name, digit, **settings):
        directory = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        tiny.save_model(directory / "snapshots" / (digit * 40), **settings)
        (directory / "refs").mkdir(exist_ok=True)
        (directory / "refs" / "main").write_text(digit * 40)
        return name

    return add_commit


def test_resume_refuses_another_hub_model(train, publish):
    train("sft", model=publish("tiny/first", "a"))
    with pytest.raises(RunDirectoryError, match="--model has other content"):
        train("sft", model=publish("tiny/second", "b", initializer_range=0.1), max_steps=4)


def test_resume_loads_recorded_commit_after_repository_changes(train, publish, stop_after):
    uninterrupted = train("dpo", "uninterrupted", model=publish("tiny/first", "a"))
    stop_after(1)
    with pytest.raises(Interrupted):
        train("dpo", model="tiny/first")
    assert_same_run(train("dpo", model=publish("tiny/first", "b", initializer_range=0.1)), uninterrupted)


def test_run_ignores_commit_published_during_training(train, publish, monkeypatch):
    uninterrupted = train("dpo", "uninterrupted", model=publish("tiny/first", "a"), eval_fraction=0.2)
    build_model = DPO.build_model
    monkeypatch.setattr(
        DPO, "build_model", lambda job: publish("tiny/first", "b", initializer_range=0.1) and build_model(job)
    )
    assert_same_run(train("dpo", model="tiny/first", eval_fraction=0.2), uninterrupted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapter_loads_from_hub(train, publish, tmp_path):
    local = train("sft", "adapter", model=publish("tiny/first", "a"), lora_rank=2)
    name = publish("tiny/adapter", "b")
    snapshot = tmp_path / "hub" / "models--tiny--adapter" / "snapshots" / ("b" * 40)
    shutil.rmtree(snapshot)
    shutil.copytree(local / "model", snapshot)
    assert_same_run(train("dpo", model=name), train("dpo", "local", model=local))


def test_nonempty_output_directory_raises(train, model):
    with pytest.raises(RunDirectoryError, match="not empty"):
        train("sft", model)


def test_locked_run_directory_raises(train, monkeypatch):
    monkeypatch.setattr(DPO, "build_model", lambda _: train("dpo"))
    with pytest.raises(RunDirectoryError, match="Another process"):
        train("dpo")


def test_larger_max_steps_extends_run_and_archives_model(train):
    options = {"schedule": "constant", "warmup": 0}
    earlier_weights = tiny.load_weights(train("dpo", max_steps=2, **options))
    run = train("dpo", max_steps=5, **options)
    assert_same_run(run, train("dpo", "uninterrupted", max_steps=5, **options))
    assert all(
        weight.equal(earlier_weights[name]) for name, weight in tiny.load_weights(run / "step-2").items()
    )
    assert read_metric(run, "step") == [1, 2, 3, 4, 5]


def test_non_finite_loss_raises(train):
    with pytest.raises(TrainingError, match="not finite at step"):
        train("sft", lr=1e30)


def test_later_format_version_raises(train):
    config = train("sft") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(RunDirectoryError, match="Upgrade"):
        preferent.report(config.parent, out=config.parent / "page.html")


def test_extending_without_checkpoint_raises(train):
    (train("sft") / "checkpoint.safetensors").unlink()
    with pytest.raises(RunDirectoryError, match="no checkpoint to extend"):
        train("sft", epochs=2)


def test_crash_before_first_step_allows_other_settings(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DPO, "losses", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("dpo")
    assert_same_run(train("dpo", seed=1), train("dpo", "fresh", seed=1))


def test_damaged_file_error_names_file(train, stop_after, tmp_path):
    stop_after(1)
    with pytest.raises(Interrupted):
        train("sft")
    os.truncate(tmp_path / "run" / "checkpoint.safetensors", 20_000)
    with pytest.raises(RunDirectoryError, match=r"checkpoint\.safetensors is damaged"):
        train("sft")
    os.truncate(tiny.save_model(tmp_path / "cut") / "model.safetensors", 20_000)
    with pytest.raises(ModelError, match="cut does not load"):
        train("sft", "other", model=tmp_path / "cut")


def test_output_path_under_file_raises(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunDirectoryError, match="file is a file"):
        train("sft", "file/run")
