"""Tiny configs of the model families whose layers are not plain causal attention."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

TEXT = tiny.ARCHITECTURES["qwen3"] | {"vocab_size": 330, "pad_token_id": 0, "initializer_range": 0.15}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_3_5 = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 0, 0]},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "gemma4_text": TEXT
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 5,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 330,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 5.0,
    },
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "nemotron_h": {name: value for name, value in TEXT.items() if name != "num_hidden_layers"}
    | _EXPERTS
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 16,
    },
    "gpt_oss": TEXT | tiny.ARCHITECTURES["gpt_oss"],
    "qwen3_5": {"text_config": _QWEN_3_5, "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}},
    "gemma3": {"text_config": TEXT | {"sliding_window": 5}, "vision_config": _VISION},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": _VISION},
    "llama4_text": TEXT
    | {"num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "floor_scale": 16},
    "bloom": tiny.ARCHITECTURES["bloom"] | {"vocab_size": 330},
}
CONFIGS["gemma3n_text"] = CONFIGS["gemma4_text"] | {
    "laurel_rank": 4,
    "activation_sparsity_pattern": [0.0] * 4,
}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
CONFIGS["falcon_h1"] = TEXT | _MAMBA_2 | {"mamba_d_ssm": 32}
CONFIGS["jamba"] = TEXT | {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 2,
    "mamba_d_state": 4,
}


def build_random_model(model_type):
    settings = deepcopy(CONFIGS[model_type])
    auto_class = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                # With the default decays, a state vanishes within a few tokens, and so would its errors.
                parameter.uniform_(-5, 0)
            elif name.endswith("dt_bias"):
                parameter.zero_()
            elif parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_random_model(directory, model_type):
    build_random_model(model_type).save_pretrained(directory)
    tiny.build_tokenizer().save_pretrained(directory)
    return directory
