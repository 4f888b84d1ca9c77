"""Sequence classifiers for the decoders that transformers has none for, such as SmolVLM and LFM2."""

from functools import cache
from typing import Any

from transformers import MODEL_MAPPING, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification


@cache
def build_classifier_class(config_class: type) -> Any:
    """Combine transformers' generic head with the family's base class, as its own classifiers do."""
    backbone_class = MODEL_MAPPING[config_class]
    family_class = next(base for base in backbone_class.__mro__[1:] if issubclass(base, PreTrainedModel))
    name = backbone_class.__name__.removesuffix("Model") + "ForSequenceClassification"
    # transformers inspects the source of a model's module, to find whether its attention can be replaced.
    attributes = {"config_class": config_class, "__module__": backbone_class.__module__}
    classifier_class: Any = type(name, (GenericForSequenceClassification, family_class), attributes)
    classifier_class.from_config = lambda config, trust_remote_code=False: classifier_class._from_config(
        config
    )
    return classifier_class
