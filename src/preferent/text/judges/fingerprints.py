"""The stored fingerprints of a judge. A change in their inputs would invalidate existing runs."""

from collections.abc import Sequence

from preferent.text.config import JudgeOptions
from preferent.text.judges.config import JudgeConfig
from preferent.text.judges.prompt_templates import PromptTemplate, build_score_template
from preferent.text.judges.response_cache import make_cache_key

# The order is part of the fingerprint.
_TRUST_REPORT_OPTIONS = (
    "criterion", "preset", "template", "server", "style", "shots", "chain_of_thought", "self_consistency",
    "reasoning_tokens", "model", "columns", "pointwise", "seed", "precision", "trust_remote_code",
)  # fmt: skip


def compute_trust_fingerprint(
    config: JudgeConfig, template: PromptTemplate, data_fingerprints: Sequence[str], model_fingerprint: str
) -> str:
    """Return the digest by which `judge` recognizes its finished output."""
    option_values = [str(getattr(config, name)) for name in _TRUST_REPORT_OPTIONS]
    for settings in filter(None, (config.get_request_fields(), config.get_processor_kwargs())):
        option_values.append(str(sorted(settings.items())))
    return make_cache_key(option_values, template.to_list(), data_fingerprints, model_fingerprint)


def serialize_score_template(options: JudgeOptions) -> str:
    """Return the text whose digest identifies a judge's prompt in the fingerprint of a reward."""
    preamble, body, label_prefix, (names, spellings), criterion = build_score_template(options).to_list()
    return (
        f"Form(preamble={preamble!r}, body={body!r}, ending={label_prefix!r}, "
        f"labels=Labels(names={names!r}, spellings={spellings!r}), criterion={criterion!r})"
    )
