"""Tiny random vision-language models with their real processors and chat templates, and image data."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

FAMILIES = ["idefics3", "gemma3", "qwen3_5", "gemma4", "qwen3_vl"]
COLORS = {"red": (220, 30, 30), "blue": (30, 30, 220)}

_TEXT = tiny.ARCHITECTURES["qwen3"] | {"tie_word_embeddings": False}
_SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 4}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_GEMMA_4 = {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "use_bidirectional_attention": "vision"}
_QWEN_TOKENS = (
    {"eos_token": "<|im_end|>", "start_token": "<|im_start|>", "image_token": "<|image_pad|>"}
    | {f"{name}_token": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    | {"video_token": "<|video_pad|>"}
)
# For each family: TRL's copy of its chat template, its special tokens, its text config and its vision config.
_SETTINGS = {
    "idefics3": (
        "smolvlm",
        {
            "eos_token": "<end_of_utterance>",
            "start_token": "<|im_start|>",
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
        },
        {"model_type": "llama"},
        _VISION | {"image_size": 16},
    ),
    "gemma3": (
        "gemma3",
        {
            "eos_token": "<end_of_turn>",
            "start_token": "<start_of_turn>",
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        _SLIDING,
        _VISION | {"image_size": 16},
    ),
    "gemma4": (
        "gemma4",
        {
            "eos_token": "<turn|>",
            "start_token": "<|turn>",
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "video_token": "<|video|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        _SLIDING | _GEMMA_4,
        _VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 128},
    ),
    "qwen3_5": (
        "qwen3_5_nothink",
        _QWEN_TOKENS,
        _LINEAR_ATTENTION | {"rope_parameters": _MROPE},
        _QWEN_VISION,
    ),
    "qwen3_vl": (
        "qwen3_vl",
        _QWEN_TOKENS,
        {"rope_parameters": _MROPE},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
}


def get_model(tmp_path_factory, family):
    """Each family is built once in a test session."""
    directory = tmp_path_factory.getbasetemp() / f"vision-{family}"
    return directory if (directory / "processor_config.json").exists() else save_model(directory, family)


def save_model(directory, family):
    template_name, tokens, text_config, vision_config = _SETTINGS[family]
    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{template_name}.jinja"
    media_tokens = {name: token for name, token in tokens.items() if name != "eos_token"}
    tokenizer = tiny.build_tokenizer(
        template.read_text(),
        eos_token=tokens["eos_token"],
        bos_token="<|bos|>",
        pad_token="<|pad|>",
        extra_special_tokens=media_tokens,
    )
    processor = _build_processor(family, tokenizer)
    text_config = _TEXT | text_config | {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    text_config |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": 1, "pad_token_id": 0}
    settings = {"idefics3": {"scale_factor": 2}, "gemma3": {"mm_tokens_per_image": 4}}.get(family, {})
    if family == "gemma4":
        text_config["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(
        family, text_config=text_config, vision_config=dict(vision_config), **settings
    )
    for name, token in media_tokens.items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "language_model" not in name and "text_model" not in name:
                parameter += 0.15 * torch.randn_like(parameter)  # Gemma's projection starts at zero.
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _build_processor(family, tokenizer):
    template = {"chat_template": tokenizer.chat_template}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **template)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, **template)
    if family == "gemma4":
        images = transformers.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        audio, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(audio, images, tokenizer, videos, **template)
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}
    )
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), **template)


def make_image(seed, size=(24, 16), color=(128, 128, 128)):
    noise = np.random.default_rng(seed).integers(-30, 31, (size[1], size[0], 3))
    return Image.fromarray((np.array(color) + noise).astype(np.uint8))


def make_color_pairs(count):
    """Rows in TRL's layout, with one question whose answer depends on the image alone."""
    rows = []
    for index in range(count):
        chosen, rejected = list(COLORS)[:: 1 if index % 2 else -1]
        image = make_image(index, (16, 16), COLORS[chosen])
        rows.append({"images": [image], "prompt": "color?", "chosen": chosen, "rejected": rejected})
    return rows
