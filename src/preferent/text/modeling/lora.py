"""Creates, loads and merges PEFT adapters."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from preferent.errors import ConfigError, ModelError
from preferent.text.config import MemoryOptions
from preferent.text.model_source import ADAPTER_KEY_PREFIX, ModelSource
from preferent.text.modeling.embeddings import count_embedding_rows, get_embedding_layers, resize_embeddings
from preferent.text.modeling.loading import get_head_parameter_names, get_module_name

# With a fixed alpha, the best learning rate hardly depends on the rank.
_DEFAULT_ALPHA = 32
# Their fused kernels read the weight of `out_proj` directly, so peft rejects an adapter on it.
_MAMBA_MODEL_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_BASE_WEIGHT_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
_TOKEN_ROWS_KEY = "trainable_tokens_delta"


def create_adapter(
    model: Any,
    source: ModelSource,
    rank: int,
    is_reward_model: bool,
    token_ids: Collection[int],
    alpha: float | None = None,
    targets: Collection[str] = (),
) -> Any:
    """Add LoRA to `targets`, by default the text backbone, and train the embedding rows of `token_ids`."""
    head_parameters = (
        [model.get_parameter(name) for name in get_head_parameter_names(model)] if is_reward_model else []
    )
    backbone = model.get_decoder() if source.is_multimodal else model.base_model
    backbone_name = get_module_name(model, backbone)
    layers = {
        name: layer
        for name, layer in backbone.named_modules(prefix=backbone_name)
        if isinstance(layer, nn.Linear | Conv1D)
    }
    is_mamba = model.config.model_type in _MAMBA_MODEL_TYPES
    layers = {name: layer for name, layer in layers.items() if not (is_mamba and name.endswith(".out_proj"))}
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha or _DEFAULT_ALPHA,
        target_modules=list(layers) if is_reward_model or is_mamba else "all-linear",
        exclude_modules=rf"(?!{re.escape(backbone_name)}\.).*" if source.is_multimodal else None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        # Without a task type, peft records the model's class. CAUSAL_LM would load a text-only class.
        task_type=None if is_reward_model or source.is_multimodal else "CAUSAL_LM",
    )
    if targets:
        expert_names = [name for name, value in backbone.named_parameters(backbone_name) if _is_expert(value)]
        matches = _match_targets(targets, [*layers, *expert_names], source)
        config.target_modules = matches & layers.keys()
        config.target_parameters = sorted(matches - layers.keys()) or None
    _add_trainable_tokens(model, config, token_ids)
    with _suppress_peft_warnings(), source.translate_load_errors():
        peft_model = get_peft_model(model, config, revision=source.base_location.commit)
    for parameter in head_parameters:
        parameter.requires_grad_(True)
    _upcast_trainable_parameters(peft_model)
    return peft_model


def validate_continued_adapter(source: ModelSource, options: MemoryOptions) -> None:
    """Raise unless the options that are set agree with the adapter of `source`, which training continues."""
    stored = source.adapter_config or {}
    adapted_names = {key.partition(".lora_")[0] for key in source.adapter_shapes if ".lora_" in key}
    targets = options.get_lora_targets()
    if options.lora_rank != stored.get("r"):
        problem = f"of rank {stored.get('r')}, but --lora-rank is {options.lora_rank}"
    elif options.lora_alpha not in (None, stored.get("lora_alpha")):
        problem = f"with alpha {stored.get('lora_alpha')}, but --lora-alpha is {options.lora_alpha:g}"
    elif targets and _match_targets(targets, adapted_names, source) != adapted_names:
        problem = f"on {_format_layer_names(adapted_names)}, but --lora-targets is {' '.join(targets)}"
    else:
        return
    raise ConfigError(
        f"{source.display_name} is an adapter {problem}. Use its settings to continue training it, or "
        "--lora-rank 0 to merge it and train all parameters."
    )


def load_adapter(
    model: Any,
    source: ModelSource,
    min_row_count: int,
    trainable: bool = False,
    token_ids: Collection[int] = (),
) -> Any:
    """Return `model` with the adapter of `source`, unmerged, and at least `min_row_count` embedding rows.

    The rows of `token_ids` become trainable too, unless the adapter holds tensors for the whole vocabulary.
    """
    path = source.get_adapter_weights_path()
    with _suppress_peft_warnings(), source.translate_load_errors():
        config = PeftConfig.from_pretrained(str(path.parent))
        tensors = {key.removeprefix(ADAPTER_KEY_PREFIX): value for key, value in load_file(path).items()}
        if source.is_multimodal:
            tensors = _rename_text_only_keys(model, config, tensors)
        if not model.can_generate() and not source.is_classifier:
            tensors = _drop_language_head(model, config, tensors)
        embedding_prefixes = tuple(
            f"{get_module_name(model, layer)}." for layer in get_embedding_layers(model)
        )
        embedding_keys = [key for key in tensors if key.startswith(embedding_prefixes)]
        saved_row_count = _count_saved_rows(tensors, embedding_prefixes)
        resize_embeddings(model, max(saved_row_count or count_embedding_rows(model), min_row_count))
        if isinstance(config, LoraConfig) and all(_TOKEN_ROWS_KEY in key for key in embedding_keys):
            _add_trainable_tokens(model, config, token_ids)
        config.inference_mode = False
        peft_model = get_peft_model(model, config, revision=source.base_location.commit)
        if trainable:
            _upcast_trainable_parameters(peft_model)
        _load_tensors(peft_model, source, tensors, embedding_prefixes, bool(token_ids))
    if trainable and getattr(config, "target_modules_to_tie", None):
        _untie_lora_factors(model, config)
    return peft_model if trainable else peft_model.requires_grad_(False)


def merge_adapter(peft_model: Any, source: ModelSource) -> Any:
    """Return the merged model. Tied embeddings are untied if the adapter changes them differently."""
    model = peft_model.get_base_model()
    base_layers = [_get_base_layer(layer) for layer in get_embedding_layers(model)]
    is_tied = len(base_layers) == 2 and base_layers[0].weight is base_layers[1].weight
    if is_tied and base_layers != get_embedding_layers(model):
        base_layers[1].weight = nn.Parameter(base_layers[1].weight.detach().clone(), requires_grad=False)
    try:
        with _suppress_peft_warnings():
            model = peft_model.merge_and_unload()
    except (NotImplementedError, ValueError) as error:
        raise ModelError(
            f"peft cannot merge the adapter {source.display_name}: {error} Train it with its own "
            "--lora-rank, and without --merge."
        ) from error
    if is_tied:
        input_layer, output_layer = get_embedding_layers(model)
        model.config.tie_word_embeddings = torch.equal(input_layer.weight, output_layer.weight)
        if model.config.tie_word_embeddings:
            output_layer.weight = input_layer.weight
        else:
            model.config.get_text_config().tie_word_embeddings = False
    return model


def is_plain_lora(source: ModelSource) -> bool:
    """Return whether the adapter is of a type that peft can always merge."""
    config = source.adapter_config or {}
    return config.get("peft_type") == "LORA" and not config.get("layer_replication")


def stores_base_embeddings(peft_model: Any, source: ModelSource) -> bool:
    """Return whether `source` stores frozen embedding matrices, which peft saves after a resize."""
    model = peft_model.get_base_model()
    layers = [layer for layer in get_embedding_layers(model) if not hasattr(layer, "modules_to_save")]
    names = [get_module_name(model, layer).rpartition(".")[2] for layer in layers]
    suffixes = tuple(f".{name}.{suffix}" for name in names for suffix in _BASE_WEIGHT_SUFFIXES)
    return any(f".{key}".endswith(suffixes) for key in source.adapter_shapes)


def _match_targets(targets: Collection[str], names: Collection[str], source: ModelSource) -> set[str]:
    """Return the `names` that end in one of `targets`. Unlike peft, reject a target that matches nothing."""
    matches = {target: {name for name in names if f".{name}".endswith(f".{target}")} for target in targets}
    if unmatched := [target for target in targets if not matches[target]]:
        raise ConfigError(
            f"--lora-targets {' '.join(unmatched)} matches no layer of {source.display_name}. "
            f"Choose from {_format_layer_names(names)}."
        )
    return set().union(*matches.values())


def _format_layer_names(names: Collection[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[2] for name in names}))


def _is_expert(parameter: Tensor) -> bool:
    """Fused experts are (num_experts, rows, columns). A depthwise convolution has one row."""
    return parameter.ndim == 3 and parameter.shape[1] > 1


@contextmanager
def _suppress_peft_warnings() -> Iterator[None]:
    """This module handles what peft warns of: tied embeddings, resized vocabularies and a moved base."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield


def _upcast_trainable_parameters(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def _untie_lora_factors(model: Any, config: Any) -> None:
    """peft ties them as transposed views, which diverge once the optimizer stores each one separately."""
    for parameter in model.get_output_embeddings().parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    config.target_modules = {name for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    config.ensure_weight_tying, config.target_modules_to_tie = False, None


def _get_base_layer(layer: Any) -> Any:
    layer = getattr(layer, "original_module", layer)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _add_trainable_tokens(model: Any, config: Any, token_ids: Collection[int]) -> None:
    """Append `token_ids` to the rows that `config` trains, in the input and the output embeddings."""
    if not token_ids:
        return
    layers = get_embedding_layers(model)
    names = [get_module_name(model, layer) for layer in layers]
    configured = config.trainable_token_indices or {}
    configured = configured if isinstance(configured, dict) else {names[0]: configured}
    # peft gives a tied output layer the rows of the input layer.
    is_tied = layers[0].weight is layers[-1].weight
    config.trainable_token_indices = {}
    for name in names[:1] if is_tied else names:
        existing: list[int] = next((ids for suffix, ids in configured.items() if name.endswith(suffix)), [])
        config.trainable_token_indices[name] = [*existing, *sorted(set(token_ids) - set(existing))]


def _count_saved_rows(tensors: dict[str, Tensor], embedding_prefixes: tuple[str, ...]) -> int:
    """Return the vocabulary size that an adapter's tensors for the embedding layers imply, or 0."""
    axes = dict.fromkeys((*_BASE_WEIGHT_SUFFIXES, "lora_B.weight"), 0) | {"lora_embedding_A": 1}
    keys = {prefix + suffix: axis for prefix in embedding_prefixes for suffix, axis in axes.items()}
    return max((tensors[key].shape[axis] for key, axis in keys.items() if key in tensors), default=0)


def _rename_text_only_keys(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move an adapter that was made on a multimodal checkpoint's text-only class into the full model."""
    decoder = model.get_decoder()
    decoder_name = get_module_name(model, decoder)
    renamings = {f"model.{child}": f"{decoder_name}.{child}" for child, _ in decoder.named_children()}
    if not any(key.startswith(tuple(f"{name}." for name in renamings)) for key in tensors):
        return tensors
    if (output_layer := model.get_output_embeddings()) is not None:
        renamings["lm_head"] = get_module_name(model, output_layer)

    def rename_key(name: str) -> str:
        old = next((old for old in renamings if f"{name}.".startswith(f"{old}.")), None)
        return name if old is None else renamings[old] + name.removeprefix(old)

    tensors = {rename_key(key): tensor for key, tensor in tensors.items()}
    # The configured names may also match layers of a tower, or nothing under the new prefix.
    adapter_infix = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
    adapted_names = {key.partition(adapter_infix)[0] for key in tensors if adapter_infix in key}
    config.target_modules = {
        name for name, layer in model.named_modules() if name in adapted_names and hasattr(layer, "weight")
    }
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = config.task_type = None
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(values := getattr(config, field, None), dict):
            setattr(config, field, {rename_key(name): value for name, value in values.items()})
    for field in ("modules_to_save", "target_parameters"):
        if names := getattr(config, field, None):
            setattr(config, field, list(map(rename_key, names)))
    return tensors


def _drop_language_head(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keep the tensors of a language model's adapter that apply to a classifier on the same backbone."""
    config.task_type = None
    if isinstance(config, LoraConfig):
        config.ensure_weight_tying, config.modules_to_tie = False, None
        if isinstance(indices := config.trainable_token_indices, dict):
            input_name = get_module_name(model, model.get_input_embeddings())
            config.trainable_token_indices = {
                name: indices[name] for name in indices if input_name.endswith(name)
            }
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(("lm_head.", "embed_out."))}


def _load_tensors(
    peft_model: Any,
    source: ModelSource,
    tensors: dict[str, Tensor],
    embedding_prefixes: tuple[str, ...],
    adds_tokens: bool,
) -> None:
    """Load `tensors`. One that matches no parameter, or a parameter that none matches, is an error."""
    model = peft_model.get_base_model()
    is_new_head = not model.can_generate() and model.config.num_labels != source.config.num_labels
    initial_state = (
        get_peft_model_state_dict(peft_model, save_embedding_layers=False) | peft_model.state_dict()
    )
    state = {ADAPTER_KEY_PREFIX + key: tensor for key, tensor in tensors.items()}
    for key, value in initial_state.items():
        name = key.removeprefix(ADAPTER_KEY_PREFIX)
        if key not in state:
            if key.endswith(_TOKEN_ROWS_KEY) and adds_tokens:
                state[key] = value
        elif state[key].shape != value.shape:
            if name.startswith(embedding_prefixes):
                state[key] = _extend_tensor(state[key], value)
            elif is_new_head and not name.startswith(f"{model.base_model_prefix}."):
                state[key] = value
    try:
        result = set_peft_model_state_dict(peft_model, state)
    except KeyError as error:
        problem = f"it has no tensor {error}"
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        problem = str(error).splitlines()[1].strip().rstrip(".")
    else:
        trainable_names = {
            name for name, parameter in peft_model.named_parameters() if parameter.requires_grad
        }
        if unexpected := [key for key in result.unexpected_keys if not _is_duplicate_key(model, key)]:
            problem = f"{len(unexpected)} tensors match no layer, such as {unexpected[0]}"
        elif missing := sorted(trainable_names.intersection(result.missing_keys)):
            problem = f"it lacks {len(missing)} tensors, such as {missing[0]}"
        else:
            return
    raise ModelError(
        f"The adapter {source.display_name} does not match {source.base_name} ({type(model).__name__}): "
        f"{problem}. Check base_model_name_or_path and target_modules in its adapter_config.json."
    )


def _is_duplicate_key(model: Any, key: str) -> bool:
    """After a resize, peft saves trained embeddings a second time, under names that it does not load."""
    layer_name, separator, _ = key.removeprefix(ADAPTER_KEY_PREFIX).partition(".modules_to_save.")
    if separator:
        return hasattr(dict(model.named_modules()).get(layer_name), "modules_to_save")
    token_adapter: Any = getattr(model.get_output_embeddings(), "token_adapter", None)
    is_tied = token_adapter is not None and token_adapter.tied_adapter is not None
    return is_tied and key == f"{ADAPTER_KEY_PREFIX}{get_module_name(model, token_adapter)}.{_TOKEN_ROWS_KEY}"


def _extend_tensor(saved: Tensor, initial: Tensor) -> Tensor:
    """Return `saved`, with the values of `initial` for tokens that were added later."""
    if any(old > new for old, new in zip(saved.shape, initial.shape, strict=True)):
        return saved
    extended = initial.detach().to("cpu", torch.float32, copy=True)
    extended[tuple(map(slice, saved.shape))] = saved
    return extended
