"""Each variant's loss and gradient equal TRL's, on the same log-probs, however the batch is divided."""

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset

import preferent
from preferent.errors import ConfigError
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.grpo import GRPO
from preferent.text.rollout.batch import RolloutMicroBatch
from tests import tiny

LENGTHS, MAX_NEW_TOKENS = [1, 7, 3, 5, 2, 6, 7, 4], 9
DATA = [{"prompt": "red"}, {"prompt": "blue"}]
TRL_GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}


def build_job(model, output_directory, **options):
    options = {"reward": tiny.score_lowercase_fraction, "max_new_tokens": MAX_NEW_TOKENS} | options
    return GRPO(
        preferent.grpo.config(model=model, data=DATA, out=output_directory, eval_fraction=0, **options)
    )


@pytest.fixture(scope="module")
def trl_trainer(model_of, tmp_path_factory):
    config = trl.GRPOConfig(
        tmp_path_factory.mktemp("trl"),
        use_cpu=True,
        bf16=False,
        max_completion_length=MAX_NEW_TOKENS,
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
    )
    trainer = trl.GRPOTrainer(
        str(model_of("llama")), tiny.score_lowercase_fraction, config, Dataset.from_list(DATA)
    )
    trainer.model.eval()  # The loss is then that of one whole batch.
    return trainer


@pytest.mark.parametrize(("kl_coef", "uses_server"), [(0.1, False), (0.0, True)])
@pytest.mark.parametrize(
    ("options", "trl_settings"),
    [
        ({}, {"loss_type": "dapo"}),
        ({"clip": 0.1, "clip_high": 0.28}, {"loss_type": "dapo", "epsilon_low": 0.1, "epsilon_high": 0.28}),
        ({"variant": "dr-grpo"}, {"loss_type": "dr_grpo"}),
        ({"variant": "gspo"}, TRL_GSPO | {"epsilon_low": 3e-4, "epsilon_high": 4e-4}),
        ({"variant": "gspo", "clip": 0.2}, TRL_GSPO),
        ({"variant": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        ({"variant": "cispo", "clip_high": 0.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    ],
)
def test_loss_and_gradient_match_trl(
    model, tmp_path, trl_trainer, monkeypatch, options, trl_settings, kl_coef, uses_server
):
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    log_probs = (-3 * torch.rand(mask.shape, generator=generator)).requires_grad_()
    old, reference, sampler = log_probs.detach() + 0.6 * torch.randn(3, *mask.shape, generator=generator)
    advantages = torch.randn(len(LENGTHS), generator=generator)

    settings = {"importance_sampling_level": "token", "epsilon_low": 0.2, "epsilon_high": 0.2} | trl_settings
    for name, value in (settings | {"beta": kl_coef, "use_vllm": uses_server}).items():
        monkeypatch.setattr(trl_trainer, name, value)
    outputs = log_probs, torch.zeros(mask.shape), None
    monkeypatch.setattr(trl_trainer, "_get_per_token_logps_and_entropies", lambda *_, **__: outputs)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
    inputs |= {"advantages": advantages, "num_items_in_batch": mask.sum(), "old_per_token_logps": old}
    inputs |= {"ref_per_token_logps": reference, "sampling_per_token_logps": sampler}
    expected = trl_trainer._compute_loss(trl_trainer.model, inputs)

    job = build_job(model, tmp_path, beta=kl_coef, **options)
    whole_batch = RolloutMicroBatch(
        sequences=[build_sequence([5], np.full(length, 10 + index)) for index, length in enumerate(LENGTHS)],
        lengths=LENGTHS,
        scores=advantages,
        rollout_token_count=sum(LENGTHS),
        rollout_completion_count=len(LENGTHS),
        sampler_log_probs=sampler[mask] if uses_server else None,
        reference_log_probs=reference[mask] if kl_coef else None,
        old_log_probs=old[mask],
    )
    micro_batches = whole_batch.split(token_budget=12)
    assert 2 < len(micro_batches) < len(LENGTHS)
    chunks = log_probs[mask].split([sum(micro_batch.lengths) for micro_batch in micro_batches])
    actual = sum(job.compute_reward_loss(*pair)["loss"] for pair in zip(micro_batches, chunks, strict=True))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, log_probs) for loss in (actual, expected)))


def test_dr_grpo_does_not_scale_advantages_by_default(model, tmp_path):
    rewards = torch.tensor([[0.0, 10.0]])
    assert build_job(model, tmp_path, variant="dr-grpo").compute_advantages(rewards).tolist() == [[-5, 5]]


def test_cispo_rejects_lower_clip_bound(model, tmp_path):
    with pytest.raises(ConfigError, match="only --clip-high"):
        build_job(model, tmp_path, variant="cispo", clip=0.2)
