"""What is loaded and saved equals what plain transformers and peft load."""

import json
import shutil
from copy import deepcopy
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, AutoTokenizer

import preferent
from preferent.distributed.runtime import Runtime
from preferent.errors import ModelError, RunDirectoryError
from preferent.optim.mixed_precision_adamw import MixedPrecisionAdamW
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine, load_frozen_model
from tests import tiny
from tests.text.modeling.checkpoints import (
    MULTIMODAL_ARCHITECTURES,
    TOKEN_IDS,
    assert_close,
    assert_matches_plain,
    build_trainable_model,
    compute_log_probs,
    compute_plain_log_probs,
    load_plain,
    read_tensors,
    save_adapter,
    save_multimodal_model,
    save_quantized_model,
    train_and_export,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="session")
def get_multimodal_model(tmp_path_factory):
    return cache(lambda name: save_multimodal_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def get_quantized_model(tmp_path_factory, model_of):
    return cache(lambda bits: save_quantized_model(tmp_path_factory.mktemp("bnb"), model_of("llama"), bits))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def is_tower_key(key):
    return any(name in key for name in ("visual", "vision", "projector", "mtp"))


def assert_classifier_matches_plain(model_name, plain_model):
    token_ids = torch.tensor([TOKEN_IDS])
    with torch.no_grad():
        scores = load_engine(ModelSource(model_name), Runtime("fp32")).compute_classifier_logits(
            [token_ids[0].numpy()]
        )
        torch.testing.assert_close(
            scores, plain_model.eval()(input_ids=token_ids).logits, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("architecture", MULTIMODAL_ARCHITECTURES)
def test_multimodal_model_keeps_class_towers_and_processor(get_multimodal_model, tmp_path, architecture):
    base = get_multimodal_model(architecture)
    assert_matches_plain(base, load_plain(base, AutoModelForImageTextToText))
    train_and_export(base, tmp_path, precision="bf16")

    before, after = read_tensors(base), read_tensors(tmp_path)
    assert after.keys() == before.keys()
    assert all(after[key].equal(before[key]) == is_tower_key(key) for key in before if before[key].ndim > 1)
    assert ModelSource(tmp_path).config.architectures == ModelSource(base).config.architectures
    saved, original = map(transformers.AutoProcessor.from_pretrained, (tmp_path, base))
    assert type(saved) is type(original)
    assert saved.image_processor.to_dict() == original.image_processor.to_dict()


@pytest.mark.parametrize("architecture", MULTIMODAL_ARCHITECTURES[:3])
def test_multimodal_lora_skips_towers(get_multimodal_model, tmp_path, architecture):
    base, adapter, merged = get_multimodal_model(architecture), tmp_path / "adapter", tmp_path / "merged"
    _, trained = train_and_export(base, adapter, lora_rank=2)
    train_and_export(base, merged, lora_rank=2, merge=True)
    assert not any(map(is_tower_key, read_tensors(adapter)))
    assert read_tensors(merged).keys() == read_tensors(base).keys()
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert [type(plain.get_base_model()).__name__] == ModelSource(base).config.architectures
    for model in (plain, load_plain(merged, AutoModelForImageTextToText)):
        assert_close(compute_plain_log_probs(model), trained)
    assert_close(compute_log_probs(adapter), trained)


@pytest.mark.parametrize("architecture", ["qwen3_5", "mistral3"])
def test_multimodal_model_trains_online(train, get_multimodal_model, architecture):
    def sum_token_ids(completion_ids):
        return list(map(sum, completion_ids))

    options = {"reward": sum_token_ids, "max_new_tokens": 4, "max_steps": 1, "batch_size": 2}
    run = train("ppo", model=get_multimodal_model(architecture), lora_rank=2, **options)
    assert tiny.read_metric(run, "grad_norm")[0] > 0


@pytest.mark.parametrize("auto_class", [AutoModelForImageTextToText, transformers.AutoModelForCausalLM])
@pytest.mark.parametrize("targets", [["q_proj", "in_proj_qkv", "lm_head"], r".*layers\.1\.mlp\.up_proj"])
def test_qwen3_5_adapter_applies_from_either_class(get_multimodal_model, tmp_path, auto_class, targets):
    expected = save_adapter(
        tmp_path, load_plain(get_multimodal_model("qwen3_5"), auto_class), target_modules=targets
    )
    assert_matches_plain(tmp_path, expected)


def test_version_1_checkpoint_names_and_shapes_are_mapped():
    def build_optimizer(**shapes):
        parameters = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
        return parameters, MixedPrecisionAdamW(
            parameters, Runtime("bf16").device_config, Runtime().distributed
        )

    stored, stored_optimizer = build_optimizer(**{"model.embed_tokens.weight": (3, 2)})
    name, rows_name = "model.language_model.embed_tokens.weight", "lm_head.trainable_tokens_delta.default"
    current, optimizer = build_optimizer(**{name: (4, 2), rows_name: (1, 2)})
    expected = torch.cat([stored["model.embed_tokens.weight"], current[name][3:], current[rows_name]])
    optimizer.load_state_dict(stored_optimizer.state_dict())
    assert torch.cat([current[name], current[rows_name]]).equal(expected)
    with pytest.raises(RunDirectoryError, match="belongs to another model"):
        stored_optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen3_5", 0), ("gemma3", 2)])
def test_multimodal_reward_model_gets_pad_token(
    train, get_multimodal_model, tmp_path, architecture, lora_rank
):
    base = shutil.copytree(get_multimodal_model(architecture), tmp_path / "base")
    update_json(base / "tokenizer_config.json", unk_token=None)
    run = train("reward", model=base, lora_rank=lora_rank, max_steps=1, warmup=0, batch_size=2)
    plain = load_plain(run / "model", AutoModelForSequenceClassification)
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert plain.config.get_text_config().pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id
    assert tokenizer.pad_token_id < plain.get_input_embeddings().num_embeddings
    assert_classifier_matches_plain(run, plain)


ADAPTER_SETTINGS = {
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "tied_embeddings": {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    "saved_head": {"modules_to_save": ["lm_head"]},
    "saved_embeddings": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tied_saved_embeddings": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trainable_tokens": {"trainable_token_indices": [40, 4]},
    "dora": {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
}


@pytest.mark.parametrize(
    ("architecture", "adapter_type"),
    [
        ("llama", "lm_head"),
        ("llama", "trainable_tokens"),
        *(("gemma3_text", adapter_type) for adapter_type in ADAPTER_SETTINGS),
    ],
)
def test_adapter_on_embeddings_equals_unmerged_adapter(model_of, tmp_path, architecture, adapter_type):
    adapter, merged, continued = (tmp_path / name for name in ("adapter", "merged", "continued"))
    plain = save_adapter(adapter, load_plain(model_of(architecture)), **ADAPTER_SETTINGS[adapter_type])
    expected = compute_plain_log_probs(plain)
    assert_close(compute_log_probs(adapter), expected)
    train_and_export(adapter, merged, lr=0)
    assert_close(compute_plain_log_probs(load_plain(merged)), expected)

    initial, trained = train_and_export(adapter, continued, lora_rank=4, precision="bf16")
    reloaded = compute_plain_log_probs(peft.AutoPeftModelForCausalLM.from_pretrained(continued))
    assert_close(torch.stack([initial, trained]), torch.stack([expected, reloaded]), atol=0.15)
    before, after = read_tensors(adapter), read_tensors(continued)
    frozen_keys = {key for key in before if "base_layer" in key}
    assert {key for key in before if after[key].equal(before[key])} == frozen_keys


@pytest.mark.parametrize(
    "adapter_type", ["lm_head", "tied_embeddings", "tied_saved_embeddings", "trainable_tokens"]
)
def test_reward_model_starts_from_adapter_on_embeddings(model_of, tmp_path, adapter_type):
    plain = save_adapter(
        tmp_path, load_plain(model_of("qwen3")), **ADAPTER_SETTINGS[adapter_type]
    ).get_base_model()
    backbone = build_trainable_model(tmp_path, reward=True)[0].engine
    backbone.set_packing(False)
    input_ids = torch.tensor([TOKEN_IDS])
    assert_close(backbone.model.model(input_ids)[0], plain.model(input_ids)[0])


@pytest.mark.parametrize("adapter_type", ["lm_head", "trainable_tokens"])
@pytest.mark.parametrize("architecture", ["gemma2", "phi"])
def test_adapted_head_gradients_match_peft(model_of, tmp_path, architecture, adapter_type):
    settings = dict(ADAPTER_SETTINGS[adapter_type])
    if architecture == "phi" and adapter_type == "trainable_tokens":
        settings["trainable_token_indices"] = {"embed_tokens": [40, 4], "lm_head": [4, 17]}
    plain = save_adapter(
        tmp_path, load_plain(model_of(architecture), attn_implementation="eager"), **settings
    )
    engine = build_trainable_model(tmp_path, format_version=1, lora_rank=4)[0].engine
    assert engine.is_packed
    engine.compute_token_log_probs([build_sequence(TOKEN_IDS[:1], TOKEN_IDS[1:])], 0.7).sum().backward()
    input_ids = torch.tensor([TOKEN_IDS])
    (plain(input_ids).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, input_ids[0, 1:, None]).sum().backward()
    actual, expected = (
        {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
        for model in (engine.model, plain.get_base_model())
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "config", [peft.IA3Config(task_type="CAUSAL_LM"), peft.LoHaConfig(target_modules=["v_proj"])]
)
def test_other_adapter_types_match_peft(model, tmp_path, config):
    assert_matches_plain(tmp_path, save_adapter(tmp_path, load_plain(model), config))


@pytest.mark.parametrize(
    ("adapter_type", "padding_row_count"),
    [("frozen", 0), ("frozen", 30), ("lm_head", 30), ("saved_embeddings", 0), ("trainable_tokens", 0)],
)
def test_adapter_with_added_tokens_matches_peft(tmp_path, adapter_type, padding_row_count):
    tokenizer = tiny.build_tokenizer()
    base = tiny.save_model(tmp_path / "base", "qwen3", vocab_size=len(tokenizer) + padding_row_count)
    tokenizer.add_tokens(["<plan>", "</plan>"])
    plain = load_plain(base)
    plain.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = save_adapter(tmp_path / "adapter", plain, **ADAPTER_SETTINGS.get(adapter_type, {}))
    tokenizer.save_pretrained(tmp_path / "adapter")
    token_ids = [*TOKEN_IDS, len(tokenizer) - 1, 50]
    assert_matches_plain(tmp_path / "adapter", expected, token_ids)
    train_and_export(tmp_path / "adapter", tmp_path / "continued", lr=0, lora_rank=4, precision="bf16")
    assert_matches_plain(tmp_path / "continued", expected, token_ids)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3]),
        peft.LoraConfig(task_type="TOKEN_CLS", target_modules=["q_proj"]),
    ],
)
def test_unsupported_adapter_is_rejected(model, tmp_path, config):
    config.base_model_name_or_path = str(model)
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="which is not supported"):
        ModelSource(tmp_path)


@pytest.mark.parametrize(
    ("edit_tensors", "message"),
    [
        (
            lambda tensors: {key.replace("layers.1", "layers.7"): tensors[key] for key in tensors},
            "match no layer",
        ),
        (lambda tensors: {key: tensors[key] for key in tensors if "v_proj" not in key}, "lacks 4 tensors"),
        (
            lambda tensors: {key: tensors[key] for key in tensors if "lm_head" not in key},
            "no tensor .*lm_head",
        ),
        (lambda tensors: {key: tensors[key][:, 1:].contiguous() for key in tensors}, "size mismatch"),
    ],
)
def test_adapter_key_that_does_not_load_is_rejected(model, tmp_path, edit_tensors, message):
    save_adapter(tmp_path, load_plain(model), modules_to_save=["lm_head"])
    path = tmp_path / "adapter_model.safetensors"
    save_file(edit_tensors(load_file(path)), path)
    with pytest.raises(ModelError, match=message):
        compute_log_probs(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "label_count"), [("llama", 1), ("gpt2", 3), ("roberta", 1), ("bert", 2)]
)
def test_classifier_adapter_matches_peft(tmp_path, monkeypatch, architecture, label_count):
    monkeypatch.setitem(tiny.ARCHITECTURES, "roberta", tiny.ARCHITECTURES["bert"])
    is_encoder = architecture.endswith(("bert", "berta"))
    base = tiny.save_model(tmp_path / "base", architecture, classes=["no", "yes"] if is_encoder else None)
    plain = load_plain(
        base, AutoModelForSequenceClassification, num_labels=label_count, ignore_mismatched_sizes=True
    )
    adapter = tmp_path / "adapter"
    targets = ["query"] if is_encoder else None
    assert_classifier_matches_plain(
        adapter, save_adapter(adapter, plain, task_type="SEQ_CLS", target_modules=targets)
    )
    assert ModelSource(adapter).config.num_labels == label_count

    train_and_export(adapter, tmp_path / "reward", lr=0, reward=True, lora_rank=2)
    reward_model = load_plain(tmp_path / "reward", AutoModelForSequenceClassification)
    assert reward_model.config.num_labels == 1
    if label_count == 1:
        assert_classifier_matches_plain(adapter, reward_model)


def test_classifier_adapter_scores_and_rewards(train, model, tmp_path):
    adapter = tmp_path / "adapter"
    plain = load_plain(model, AutoModelForSequenceClassification, num_labels=1)
    expected = save_adapter(adapter, plain, task_type="SEQ_CLS")
    rows = tiny.make_pairs(2)
    preferent.score(model=adapter, data=rows, out=tmp_path / "scores.jsonl")
    for row, scored in zip(rows, tiny.read_rows(tmp_path / "scores.jsonl"), strict=True):
        inputs = tiny.build_tokenizer().apply_chat_template(
            row["prompt"] + row["chosen"], return_tensors="pt"
        )
        assert scored["score_chosen"] == pytest.approx(expected(**inputs).logits.item(), abs=1e-4)
    run = train("grpo", reward=str(adapter), max_steps=1, max_new_tokens=4, batch_size=2)
    assert tiny.read_metric(run, "grad_norm")[0] > 0


def test_classifier_adapter_with_added_pad_token_matches_peft(tmp_path):
    tokenizer = tiny.build_tokenizer(pad_token=None)
    base = tiny.save_model(tmp_path / "base", tokenizer=tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    plain = load_plain(base, AutoModelForSequenceClassification, num_labels=1)
    plain.resize_token_embeddings(len(tokenizer))
    plain.config.pad_token_id = tokenizer.pad_token_id
    expected = save_adapter(tmp_path / "adapter", plain, task_type="SEQ_CLS")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_classifier_matches_plain(tmp_path / "adapter", expected)


def test_classifier_adapter_without_head_is_rejected(model, tmp_path):
    save_adapter(tmp_path, load_plain(model))
    update_json(tmp_path / "adapter_config.json", task_type="SEQ_CLS")
    with pytest.raises(ModelError, match=r"such as score\.weight"):
        load_engine(ModelSource(tmp_path), Runtime("fp32"))


def test_small_adapter_is_evaluated_unmerged_in_bf16(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    plain = save_adapter(tmp_path / "adapter", load_plain(base), std=3e-4)
    layer_name = "model.layers.0.self_attn.q_proj"
    layer = load_engine(ModelSource(tmp_path / "adapter"), Runtime("bf16")).model.get_submodule(layer_name)
    inputs = torch.randn(64, 32).bfloat16()
    with torch.no_grad():
        peft_layer = plain.get_base_model().get_submodule(layer_name)
        exact, unmerged = deepcopy(peft_layer).double()(inputs.double()), peft_layer(inputs)
        merged = plain.merge_and_unload().get_submodule(layer_name)(inputs)
        error = (layer(inputs) - exact).norm()
    assert error <= (unmerged - exact).norm()
    assert error < (merged - exact).norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_adapter_on_quantized_base_matches_peft(get_quantized_model, tmp_path, bits):
    base, adapter, merged = get_quantized_model(bits), tmp_path / "adapter", tmp_path / "merged"
    _, trained = train_and_export(base, adapter, lora_rank=2)
    assert all(value.any() for key, value in read_tensors(adapter).items() if "lora_B" in key)
    assert_close(compute_log_probs(adapter), trained)
    expected = compute_plain_log_probs(peft.PeftModel.from_pretrained(load_plain(base), adapter))
    assert_close(trained, expected, atol=0.1 if bits == 8 else 1e-3)  # 8-bit layers round their inputs.

    train_and_export(base, merged, lora_rank=2, merge=True)
    dequantized = load_plain(base)
    dequantized.dequantize()
    assert not hasattr(ModelSource(merged).config, "quantization_config")
    assert_matches_plain(merged, peft.PeftModel.from_pretrained(dequantized, adapter))


def test_reward_model_trains_on_quantized_base(get_quantized_model, tmp_path):
    _, trained = train_and_export(get_quantized_model(4), tmp_path, reward=True, lora_rank=2)
    plain = load_plain(tmp_path, AutoModelForSequenceClassification)
    assert_close(plain(torch.tensor([TOKEN_IDS])).logits, trained)


def test_quantized_base_without_lora_is_rejected_before_training(get_quantized_model):
    with pytest.raises(ModelError, match=r"quantized \(bitsandbytes\).*--lora-rank"):
        build_trainable_model(get_quantized_model(4))


@pytest.mark.parametrize(
    ("settings", "lora_rank"),
    [({"length_penalty": 0.8}, 0), ({"pad_token_id": -1}, 0), ({"temperature": 0.6}, 2)],
)
def test_generation_config_changes_only_in_stop_tokens(model, tmp_path, settings, lora_rank):
    base, output = shutil.copytree(model, tmp_path / "base"), tmp_path / "output"
    update_json(base / "generation_config.json", **settings, _from_model_config=False)
    train_and_export(base, output, lora_rank=lora_rank)
    original, saved = map(transformers.GenerationConfig.from_pretrained, (base, output))
    assert saved.to_dict() == original.to_dict() | {"eos_token_id": [2, 4]}
    assert load_frozen_model(
        ModelSource(output), Runtime(), torch.float32
    ).generation_config.eos_token_id == [2, 4]


def test_config_that_cannot_be_saved_is_rejected_before_training(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    update_json(base / "config.json", output_attentions=True)
    with pytest.raises(ModelError, match=r"fail to save .*output_attentions"):
        build_trainable_model(base)
