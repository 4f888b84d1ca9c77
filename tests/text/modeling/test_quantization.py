import json

import peft
import pytest
import torch
import transformers

import preferent
from preferent.errors import ConfigError, DependencyError
from preferent.text.model_source import ModelSource
from tests import tiny
from tests.text.modeling.checkpoints import (
    assert_close,
    assert_matches_plain,
    build_trainable_model,
    compute_plain_log_probs,
    load_plain,
    read_tensors,
    save_adapter,
    save_multimodal_model,
    train_and_export,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QLORA = {"lora_rank": 2, "quantize": "4bit"}


def load_plain_4bit(directory):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return load_plain(directory, quantization_config=settings)


def list_quantized_layers(model):
    return [name for name, layer in model.named_modules() if type(layer).__name__ == "Linear4bit"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_qlora_matches_peft_and_merges_into_the_unquantized_base(model_of, tmp_path, architecture):
    base, adapter, merged = model_of(architecture), tmp_path / "adapter", tmp_path / "merged"
    initial, trained = train_and_export(base, adapter, **QLORA)
    assert_close(initial, compute_plain_log_probs(load_plain_4bit(base)))
    assert not torch.allclose(initial, compute_plain_log_probs(load_plain(base)), atol=1e-3)
    plain = peft.PeftModel.from_pretrained(load_plain_4bit(base), adapter)
    assert_close(trained, compute_plain_log_probs(plain))

    train_and_export(base, merged, merge=True, **QLORA)
    assert not hasattr(ModelSource(merged).config, "quantization_config")
    assert_matches_plain(merged, peft.PeftModel.from_pretrained(load_plain(base), adapter))


def test_reward_model_quantizes_an_adapter_after_merging_it(model, tmp_path):
    save_adapter(tmp_path / "adapter", load_plain(model)).merge_and_unload().save_pretrained(
        tmp_path / "merged"
    )
    reward_model = build_trainable_model(tmp_path / "adapter", reward=True, **QLORA)[0].engine.model
    token_ids = torch.arange(11, 20)[None]
    expected = load_plain_4bit(tmp_path / "merged").model(token_ids)[0]
    reward_model.set_attn_implementation("sdpa")
    assert len(list_quantized_layers(reward_model)) >= 7
    assert_close(reward_model.model(token_ids)[0], expected)


def test_vision_tower_and_heads_stay_unquantized(tmp_path):
    model = build_trainable_model(save_multimodal_model(tmp_path, "gemma3"), **QLORA)[0].engine.model
    names = list_quantized_layers(model)
    assert names
    assert all(name.startswith("model.language_model.layers.") for name in names)


@pytest.mark.parametrize("merge", [False, True])
def test_evaluation_gives_no_credit_for_dequantizing(train, merge):
    run = train("sft", lr=0, merge=merge, eval_fraction=0.5, **QLORA)
    metrics = json.loads((run / "summary.json").read_text())["eval"]
    assert metrics["loss_change"] == pytest.approx(0, abs=1e-5)


def test_online_method_trains_on_a_quantized_base(train):
    def reward_length(completions, **_):
        return [float(len(str(completion))) for completion in completions]

    run = train("grpo", reward=reward_length, max_steps=2, group_size=2, max_new_tokens=4, **QLORA)
    assert all(value.any() for key, value in read_tensors(run / "model").items() if "lora_B" in key)


def test_score_uses_the_quantized_model(model, tmp_path):
    def compute_scores(**options):
        path = tmp_path / f"{len(options)}.jsonl"
        preferent.score(model=model, data=tiny.make_pairs(2), out=path, **options)
        return path.read_text()

    assert compute_scores(quantize="4bit") != compute_scores()
    assert ModelSource(model, quantize="4bit").fingerprint != ModelSource(model).fingerprint


def test_missing_bitsandbytes_names_the_extra(model, monkeypatch):
    monkeypatch.setattr("preferent.text.model_source.find_spec", lambda name: None)
    with pytest.raises(DependencyError, match=r"\[quantize\]"):
        ModelSource(model, quantize="4bit")


@pytest.mark.parametrize("options", [{"quantize": "4bit"}, {"lora_alpha": 8}, {"lora_targets": ["q_proj"]}])
def test_adapter_options_need_a_rank(model, options):
    with pytest.raises(ConfigError, match="--lora-rank"):
        build_trainable_model(model, **options)
