"""Patched models equal stock ones, and a module that computes something else is left alone."""

from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.patching import patch_layers
from preferent.text.modeling.quantization import quantize_in_place
from tests import tiny
from tests.kernels.interpreter import interpret_triton
from tests.kernels.parity import assert_relative_errors_below
from tests.text.modeling.families import CONFIGS, TEXT
from tests.text.modeling.parity import build_test_sequences, compute_unbatched_log_probs

ALL_FUSED = {"RMSNorm", "Rope", "Projection", "GatedMLP"}
SETTINGS = CONFIGS | {
    name: TEXT | tiny.ARCHITECTURES.get(name, {})
    for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "smollm3", "cohere", "glm4")
}
SETTINGS["olmo"] = TEXT | {"clip_qkv": 0.5}


def build_model(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **deepcopy(SETTINGS[model_type]) | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def copy_patched(model):
    patched_model = deepcopy(model)
    patch_layers(patched_model, on_cpu=False)
    return patched_model


def compute_gradients(output, model):
    loss = (output * torch.linspace(-1, 2, output.shape[-1], device=output.device)).mean()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(loss, parameters, materialize_grads=True)]
    )


def list_fused_ops(output):
    nodes, pending_nodes = set(), [output.grad_fn]
    while pending_nodes:
        if (node := pending_nodes.pop()) and node not in nodes:
            nodes.add(node)
            pending_nodes += [next_node for next_node, _ in node.next_functions]
    return {node.name().removesuffix("FunctionBackward") for node in nodes} & ALL_FUSED


def assert_patches_preserve_results(model, expected_ops):
    patched_model = copy_patched(model)
    token_ids = torch.randint(5, 300, (2, 35))
    actual, expected = (each(token_ids, use_cache=False).logits for each in (patched_model, model))
    assert (list_fused_ops(actual), list_fused_ops(expected)) == (expected_ops, set())
    with torch.inference_mode():
        inference_logits = patched_model(token_ids, use_cache=False).logits
    assert_relative_errors_below(
        [actual, inference_logits, compute_gradients(actual, patched_model)],
        [expected, expected, compute_gradients(expected, model)],
        1e-4,
    )


@pytest.mark.parametrize(
    ("model_type", "expected_ops"),
    [
        *((name, ALL_FUSED) for name in ("qwen2", "smollm3", "qwen3_5_text", "gemma4_text", "lfm2")),
        ("phi3", ALL_FUSED - {"Projection"}),
        ("gpt_oss", ALL_FUSED - {"GatedMLP"}),
        ("olmo", ALL_FUSED - {"RMSNorm"}),
        # These interleave the rotated dimensions.
        ("cohere", {"GatedMLP"}),
        ("glm4", {"RMSNorm", "GatedMLP"}),
    ],
)
def test_patched_model_matches_stock_model(model_type, expected_ops):
    assert_patches_preserve_results(build_model(model_type), expected_ops)


@pytest.mark.parametrize(
    ("options", "expected_ops"),
    [
        ({}, ALL_FUSED),
        ({"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 5}}, ALL_FUSED),
        ({"use_rslora": True, "lora_dropout": 0.5, "bias": "all"}, ALL_FUSED),
        ({"use_dora": True}, {"RMSNorm", "Rope"}),
        ({"lora_bias": True, "target_modules": ["q_proj", "o_proj", "up_proj"]}, {"RMSNorm", "Rope"}),
    ],
)
def test_patched_lora_matches_peft(options, expected_ops):
    config = LoraConfig(**{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options)
    assert_patches_preserve_results(get_peft_model(build_model("qwen2"), config).eval(), expected_ops)


def test_patched_lora_over_4bit_base_matches_peft():
    model = build_model("qwen2", hidden_size=64, head_dim=16)
    quantize_in_place(model, torch.float32)
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(model, config).eval()
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    assert_patches_preserve_results(model, ALL_FUSED)


def test_patched_lora_can_be_disabled():
    model, token_ids = build_model("qwen2"), torch.arange(5, 12)[None]
    expected = model(token_ids).logits
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft_model = copy_patched(get_peft_model(model, config).eval())
    with peft_model.disable_adapter():
        torch.testing.assert_close(peft_model(token_ids).logits, expected)


def test_hook_on_fused_layer_is_called():
    model, calls = copy_patched(build_model("llama")), []
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].self_attn.k_proj):
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    model(torch.arange(5, 12)[None])
    assert len(calls) == 2


class ClampedMLP(LlamaMLP):
    def forward(self, inputs):
        return self.down_proj(self.act_fn(self.gate_proj(inputs).clamp(max=1000)) * self.up_proj(inputs))


class SwappedMLP(LlamaMLP):
    def forward(self, inputs):
        return self.down_proj(self.act_fn(self.up_proj(inputs)) * self.gate_proj(inputs))


class OuterEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, inputs):
        return self.weight * inputs / (inputs.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("module_class", [ClampedMLP, SwappedMLP, OuterEpsilonRMSNorm])
def test_module_with_other_formula_is_not_patched(module_class):
    with torch.device("meta"):
        model = build_model("llama")
        model.extra = module_class(32 if module_class is OuterEpsilonRMSNorm else model.config)
    patch_layers(model, on_cpu=False)
    assert "forward" not in vars(model.extra)
    assert "forward" in vars(model.model.norm) and "forward" in vars(model.model.layers[0].mlp)


def assert_engine_matches_stock_model(engine, model, sequences, tolerance, context=nullcontext):
    expected = compute_unbatched_log_probs(model, sequences, 0.7)
    with context():
        actual = engine.compute_token_log_probs(sequences, 0.7)
        gradients = compute_gradients(actual, engine.model)
    assert_relative_errors_below(
        [actual, gradients], [expected, compute_gradients(expected, model)], tolerance
    )


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt_oss"])
def test_engine_on_interpreted_triton_matches_stock_model(monkeypatch, model_type):
    # Without the check, a wrong kernel fails this test and cannot fall back.
    monkeypatch.setattr("preferent.kernels.fast_path.verify_fast_path", lambda *_: True)
    model = build_model(model_type, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    sequences = [build_sequence(np.arange(5, 10), completion) for completion in ([20, 21, 22], [23, 24])]
    assert_engine_matches_stock_model(Engine(copy_patched(model)), model, sequences, 1e-4, interpret_triton)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "lora_rank"), [("qwen2", 0), ("qwen2", 8), ("gemma2", 0)])
def test_engine_on_cuda_matches_stock_model_without_host_sync(monkeypatch, model_type, lora_rank):
    monkeypatch.setattr("preferent.kernels.fast_path.logger.warning", pytest.fail)
    model = build_model(model_type, hidden_size=512, head_dim=64, initializer_range=0.03).cuda()
    if lora_rank:
        config = LoraConfig(r=lora_rank, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, config).get_base_model().eval()
    patched_model = copy_patched(model)
    for parameter in patched_model.parameters():  # The rotary frequencies, a buffer, stay in fp32.
        parameter.data = parameter.data.bfloat16()
    engine, sequences = Engine(patched_model), build_test_sequences()
    assert_engine_matches_stock_model(engine, model, sequences, 0.05)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.compute_token_log_probs(sequences, 0.7).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
