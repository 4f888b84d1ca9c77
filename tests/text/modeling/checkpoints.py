"""Tiny multimodal, quantized and adapter checkpoints from plain transformers and peft."""

import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from preferent.distributed.runtime import Runtime
from preferent.optim.mixed_precision_adamw import MixedPrecisionAdamW
from preferent.text.config import TrainConfig
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import TrainableModel, load_engine
from tests import tiny

TOKEN_IDS = [3, 40, 41, 4, 3, 270, 90, 17, 4, 200, 2, 65]
MULTIMODAL_ARCHITECTURES = ["qwen3_5", "gemma3", "mistral3", "qwen3_vl", "llama4"]

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_SUB_CONFIGS = {
    "qwen3_5": (_LINEAR_ATTENTION | {"rope_parameters": _MROPE}, _QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": _MROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "gemma3": (tiny.ARCHITECTURES["gemma3_text"], _VISION),
    "mistral3": ({"model_type": "mistral"}, _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 64},
        _VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


def save_multimodal_model(directory, architecture):
    media_tokens = {"image_token": "<|image|>", "boi_token": "<|boi|>", "eoi_token": "<|eoi|>"}
    tokenizer = tiny.build_tokenizer(
        unk_token="<|pad|>", extra_special_tokens=media_tokens | {"video_token": "<|video|>"}
    )
    text_config, vision_config = _SUB_CONFIGS[architecture]
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=tiny.ARCHITECTURES["llama"] | text_config | tokens | {"initializer_range": 0.15},
        vision_config=dict(vision_config),
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    _build_processor(architecture, tokenizer).save_pretrained(directory)
    if architecture == "qwen3_5":
        path = directory / "model.safetensors"
        save_file(load_file(path) | {"mtp.fc.weight": torch.randn(32, 64)}, path, {"format": "pt"})
    return directory


def _build_processor(architecture, tokenizer):
    if architecture.startswith("qwen"):
        image_processor = transformers.Qwen2VLImageProcessor(patch_size=4)
        video_processor = transformers.Qwen3VLVideoProcessor()
        return transformers.Qwen3VLProcessor(image_processor, tokenizer, video_processor)
    family = {"gemma3": "Gemma3", "mistral3": "Pixtral", "llama4": "Llama4"}[architecture]
    image_processor = getattr(transformers, f"{family}ImageProcessor")()
    return getattr(transformers, f"{family}Processor")(image_processor, tokenizer)


def save_quantized_model(directory, base_directory, bits):
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base_directory, quantization_config=settings)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(base_directory).save_pretrained(directory)
    return directory


def save_adapter(directory, model, config=None, std=0.1, **settings):
    """Save an adapter of `model` with random trained values, and return the unmerged peft model."""
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        peft_model = peft.get_peft_model(model, config or peft.LoraConfig(**settings))
        for parameter in peft_model.parameters():
            if parameter.requires_grad:
                parameter += std * torch.randn_like(parameter)
        peft_model.save_pretrained(directory)
    return peft_model.eval()


def load_plain(directory, auto_class=transformers.AutoModelForCausalLM, **options):
    model = auto_class.from_pretrained(directory, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # Its packed layout needs wider layers than these.
    return model


def build_trainable_model(model_name, precision="fp32", reward=False, format_version=2, **options):
    config = TrainConfig(model=model_name, data=[], out="unused", **options)
    source = ModelSource(model_name, quantize=config.quantize)
    renderer = ChatRenderer.from_config(source, config)
    runtime = Runtime(precision)
    return TrainableModel(
        source, config, runtime, reward, renderer=renderer, format_version=format_version
    ), renderer


def train_and_export(model_name, directory, lr=1e-2, precision="fp32", reward=False, **options):
    """Apply one update outside a run. Return the outputs for TOKEN_IDS before and after it."""
    trainable_model, renderer = build_trainable_model(model_name, precision, reward, **options)
    engine, sequence = trainable_model.engine, build_sequence(TOKEN_IDS[:1], TOKEN_IDS[1:])
    runtime = Runtime(precision)
    optimizer = MixedPrecisionAdamW(
        dict(engine.model.named_parameters()), runtime.device_config, runtime.distributed
    )

    def compute_outputs():
        return (
            engine.compute_classifier_logits([sequence.ids])
            if reward
            else engine.compute_token_log_probs([sequence])
        )

    optimizer.backward(-(before := compute_outputs()).sum())
    optimizer.step(1, lr, weight_decay=0.1, grad_clip_divisor=1.0)
    after = compute_outputs().detach()
    optimizer.release()
    trainable_model.export(directory, renderer)
    return before.detach(), after


def read_tensors(directory):
    (path,) = directory.glob("*.safetensors")
    return load_file(path)


@torch.no_grad()
def compute_plain_log_probs(model, token_ids=TOKEN_IDS):
    input_ids = torch.tensor([token_ids])
    log_probs = model.eval()(input_ids=input_ids).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, input_ids[0, 1:, None])[:, 0]


@torch.no_grad()
def compute_log_probs(model_name, precision="fp32", token_ids=TOKEN_IDS):
    engine = load_engine(ModelSource(model_name), Runtime(precision))
    return engine.compute_token_log_probs([build_sequence(token_ids[:1], token_ids[1:])])


def assert_close(actual, expected, atol=2e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-4)


def assert_matches_plain(model_name, plain_model, token_ids=TOKEN_IDS):
    assert_close(
        compute_log_probs(model_name, token_ids=token_ids), compute_plain_log_probs(plain_model, token_ids)
    )
