"""A training micro-batch never waits for the device, in its forward pass, its loss or its backward pass."""

from dataclasses import replace

import pytest
import torch

from preferent.text.job import TextJob
from preferent.text.online_job import OnlineJob
from tests.host_sync import forbid_host_sync
from tests.text.modeling import families


def score_by_index(completions):
    return list(range(len(completions)))


ONLINE_OPTIONS = {"reward": score_by_index, "max_new_tokens": 3, "batch_size": 2, "beta": 0.1}


class MicroBatchFinished(BaseException):
    pass


def move_job_to_meta_device(job, step):
    """An online job first samples its rollout on the CPU."""
    if isinstance(job, OnlineJob):
        rollout = job._get_rollout(step)
        for index, micro_batch in enumerate(rollout.micro_batches):
            tensors = {
                name: value.to("meta") for name, value in vars(micro_batch).items() if torch.is_tensor(value)
            }
            tensors.pop("length_tensor", None)
            rollout.micro_batches[index] = replace(micro_batch, **tensors)
        if job._value_head:
            job._value_head.to("meta")
    job.engine.model.to("meta").get_input_embeddings().sparse = False  # As on an accelerator.


@pytest.fixture
def run_micro_batch(train, monkeypatch):
    """Runs the first micro-batch of a command under `forbid_host_sync`, and returns its kernel launches."""
    compute_step_losses = TextJob.compute_step_losses

    def run_command(command, uses_triton=True, **options):
        def run_first_micro_batch(job, step):
            move_job_to_meta_device(job, step)
            with forbid_host_sync(uses_triton) as launches:
                loss = next(
                    metrics["loss"] for metrics in compute_step_losses(job, step) if "loss" in metrics
                )
                loss.backward()
            raise MicroBatchFinished(launches)

        monkeypatch.setattr(TextJob, "compute_step_losses", run_first_micro_batch)
        with pytest.raises(MicroBatchFinished) as finished:
            train(command, max_steps=1, **options)
        return finished.value.args[0]

    return run_command


@pytest.mark.parametrize(
    ("command", "architecture", "options"),
    [
        ("sft", "gemma2", {}),
        ("dpo", "llama", {"variant": "likelihood", "lora_rank": 2}),
        ("kto", "qwen3", {}),
        ("reward", "gemma3_text", {"activation_checkpointing": True}),
        ("grpo", "llama", ONLINE_OPTIONS | {"variant": "gspo", "updates": 2}),
        ("ppo", "llama", ONLINE_OPTIONS),
        ("reinforce", "llama", ONLINE_OPTIONS),
    ],
)
def test_micro_batch_has_no_host_sync(run_micro_batch, model_of, command, architecture, options):
    assert "_grad_key_value_kernel" in run_micro_batch(command, model=model_of(architecture), **options)


def test_micro_batch_has_no_host_sync_without_triton(run_micro_batch, model_of):
    launches = run_micro_batch("dpo", uses_triton=False, model=model_of("gemma3_text"))
    assert launches and not any(name.endswith("_kernel") for name in launches)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_experts_and_recurrent_layers_have_no_host_sync(run_micro_batch, tmp_path, model_type):
    model = families.save_random_model(tmp_path / "model", model_type)
    assert "_grad_key_value_kernel" in run_micro_batch("sft", model=model, batch_size=2, precision="bf16")


def test_launch_count_is_independent_of_batch_size(run_micro_batch):
    assert run_micro_batch("dpo", batch_size=2) == run_micro_batch("dpo", batch_size=8, out="larger")


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda tensor: tensor.sum().item(),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor[[0, 1]],
        lambda tensor: tensor.new_tensor([1.0]),
        lambda tensor: torch.ones(2).to(tensor.device),
    ],
)
def test_guard_detects_host_sync(synchronize):
    tensor = torch.empty(2, device="meta")
    with forbid_host_sync(uses_triton=False), pytest.raises((AssertionError, RuntimeError)):
        synchronize(tensor)
