from math import log

import pytest
import torch

import preferent
from preferent.errors import ConfigError
from tests import tiny
from tests.tiny import read_metric, read_summary


@pytest.mark.parametrize("variant", ["ipo", "simpo", "reference-free", "likelihood"])
def test_variant_reaches_held_out_accuracy(train, variant):
    summary = read_summary(train("dpo", data=tiny.make_pairs(160), variant=variant, eval_fraction=0.3))
    assert summary["eval"]["accuracy"] > 0.7


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "lfm2", "bloom"])
def test_initial_loss_is_ln_2_for_model_with_dropout(train, model_of, architecture, precision):
    run_directory = train("dpo", model=model_of(architecture), precision=precision, token_budget=100, lr=0)
    assert read_metric(run_directory) == pytest.approx([log(2)] * 3, abs=1e-6)
    assert read_metric(run_directory, "margin") == [0, 0, 0]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_reference_model_includes_sft_adapter(train, tmp_path, lora_rank):
    def compute_scores(run_directory):
        path = tmp_path / f"{run_directory.name}.jsonl"
        preferent.score(model=run_directory, data=tiny.make_pairs(4), out=path)
        return torch.tensor([[row["score_chosen"], row["score_rejected"]] for row in tiny.read_rows(path)])

    sft_run = train("sft", "sft", lora_rank=4)
    dpo_run = train("dpo", model=sft_run, lora_rank=lora_rank, lr=0)
    assert read_metric(dpo_run)[0] == pytest.approx(log(2), abs=1e-6)
    torch.testing.assert_close(compute_scores(sft_run), compute_scores(dpo_run))
    with pytest.raises(ConfigError, match="adapter of rank 4"):
        train("dpo", "other", model=sft_run, lora_rank=8)
