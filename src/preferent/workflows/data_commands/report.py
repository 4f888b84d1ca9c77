"""The results of `data check` and `data convert`, and their text form."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from preferent.common.formatting import escape_control_characters, format_count
from preferent.data import media
from preferent.data.audit import DatasetAudit, Finding, Rate
from preferent.data.dataset import KIND_DESCRIPTIONS, ExampleDataset
from preferent.data.errors import quote_value, quote_values
from preferent.data.records import Example, Message, Text, serialize_text

_MAX_SAMPLE_COMPLETIONS = 3
_MAX_SAMPLE_CHARACTERS = 1200
_MIN_REPORTED_BIAS = 0.05

# A label and its value.
Line = tuple[str, str]


class TokenStatistics(NamedTuple):
    lengths: np.ndarray
    """Shape (num_examples,): the tokens in each prompt plus its longest completion."""
    max_length: int
    truncated_count: int
    drop_counts: Counter[str]
    sample_index: int
    rendered_sample: list[str]
    training_error: str | None
    """The error that training on this dataset would raise."""


@dataclass(frozen=True)
class ConversionReport:
    dataset: ExampleDataset
    output_path: Path
    row_count: int

    def __str__(self) -> str:
        output_line = ("Wrote", f"{format_count(self.row_count, 'row')} to {self.output_path}")
        return _format_table([*_describe_source(self.dataset), output_line])


@dataclass(frozen=True)
class CheckReport:
    dataset: ExampleDataset
    audit: DatasetAudit
    eval_dataset: ExampleDataset | None
    token_statistics: TokenStatistics | None

    def __str__(self) -> str:
        lines = [
            *_describe_source(self.dataset),
            *self._describe_content(),
            *self._describe_lengths(),
            *self._describe_labels(),
            *self._describe_duplicates(),
        ]
        return f"{_format_table(lines)}\n\n{self._format_sample()}"

    def _describe_content(self) -> Iterator[Line]:
        audit, kind = self.audit, self.dataset.kind
        if kind == "comparisons":
            comparisons = format_count(audit.item_count, "comparison")
            content = f"{comparisons} ({audit.tie_count:,} tied, {audit.soft_label_count:,} soft)"
        elif kind == "good/bad":
            undesirable_count = audit.item_count - audit.desirable_count
            content = f"{audit.desirable_count:,} good and {undesirable_count:,} bad completions"
        else:
            content = KIND_DESCRIPTIONS[kind].content
        yield "Holds", f"{content}, {format_count(audit.prompt_count, 'distinct prompt')}"
        yield "Suits", KIND_DESCRIPTIONS[kind].suitable_commands
        findings = {"Empty prompts": audit.empty_prompts, "Empty answers": audit.empty_completions}
        for label, finding in findings.items():
            if finding.occurrence_count:
                yield label, f"kept, in {_format_finding(finding, 'example', self.dataset)}"

    def _describe_lengths(self) -> Iterator[Line]:
        if (statistics := self.token_statistics) is None:
            yield "Tokens", "add --model to count them against --max-length"
            return
        median, p90, maximum = np.quantile(statistics.lengths, [0.5, 0.9, 1], method="higher")
        yield "Tokens", f"median {median:,}, 90th percentile {p90:,}, maximum {maximum:,}"
        truncated_count, dropped_count = statistics.truncated_count, statistics.drop_counts.total()
        fit_count = len(self.dataset) - truncated_count - dropped_count
        counts = f"{fit_count:,} fit, {truncated_count:,} truncated, {dropped_count:,} dropped"
        yield "Limit", f"{statistics.max_length:,} tokens: {counts}"
        yield from _describe_drop_reasons(statistics.drop_counts)
        if statistics.training_error:
            yield "Training stops", statistics.training_error

    def _describe_labels(self) -> Iterator[Line]:
        audit = self.audit
        if rate := audit.longer_win_rate:
            pairs = format_count(rate.sample_size, "decided pair")
            caveat = ": a model can score well by length alone" if _is_biased(rate) else ""
            yield "Longer wins", f"{_format_rate(rate)} of {pairs}, by characters{caveat}"
        if rate := audit.first_win_rate:
            pairs = format_count(rate.sample_size, "decided pair")
            caveat = (
                ": the labels have position bias, unless the sides were sorted" if _is_biased(rate) else ""
            )
            yield "First wins", f"{_format_rate(rate)} of {pairs}{caveat}"
        elif self.dataset.kind == "comparisons":
            yield "First wins", "position bias is unknown: the layout does not record the display order"
        if rate := audit.agreement:
            items = f"{format_count(rate.sample_size, 'item')} with several annotators"
            yield "Agreement", f"{_format_rate(rate)} on {items}; chance level {audit.chance_agreement:.1%}"
        elif self.dataset.kind in ("comparisons", "good/bad"):
            yield "Agreement", "unknown: no item has labels from two annotators"

    def _describe_duplicates(self) -> Iterator[Line]:
        audit, dataset = self.audit, self.dataset
        noun = "comparison" if dataset.kind == "comparisons" else "example"
        yield "Duplicates", _format_finding(audit.duplicates, f"repeated {noun}", dataset)
        qualifier = ""
        if audit.near_duplicates.occurrence_count:
            qualifier = " with a variant of an earlier prompt, or the same completions"
        yield "Near-duplicates", _format_finding(audit.near_duplicates, "example", dataset, qualifier)
        if dataset.kind in ("comparisons", "good/bad"):
            yield "Contradictions", _format_finding(audit.contradictions, noun, dataset, " labeled both ways")
        if (eval_dataset := self.eval_dataset) is not None and audit.shared_with_eval:
            qualifier = f" of {len(eval_dataset):,} in {eval_dataset.name} with a prompt that is also here"
            yield (
                "Shared prompts",
                _format_finding(audit.shared_with_eval, "example", eval_dataset, qualifier),
            )

    def _format_sample(self) -> str:
        statistics = self.token_statistics
        example = self.dataset[statistics.sample_index if statistics else 0]
        headings = _make_completion_headings(example)
        if statistics:
            title = f"Sample from {example.location}, as the model will see it"
            sections = list(zip(headings or ["prompt"], statistics.rendered_sample, strict=True))
            sections = sections[:_MAX_SAMPLE_COMPLETIONS]
        else:
            title = f"Sample from {example.location} (--model shows it in the chat template)"
            sections = list(zip(headings, map(_format_text, example.completions), strict=True))
            sections = [("prompt", _format_text(example.prompt)), *sections[:_MAX_SAMPLE_COMPLETIONS]]
        blocks = [f"  {heading}\n{_quote_block(text)}" for heading, text in sections]
        return "\n".join([escape_control_characters(title), *blocks])


def _describe_source(dataset: ExampleDataset) -> Iterator[Line]:
    yield "Data", dataset.name
    yield "Layout", dataset.layout
    mappings = [
        name if name == column else f"{name}={quote_value(column)}"
        for name, column in dataset.columns.items()
    ]
    yield "Columns", ", ".join(mappings)
    if dataset.unused_columns:
        yield "Other columns", quote_values(dataset.unused_columns)
    dropped_count = dataset.drop_counts.total()
    kept_count = dataset.row_count - dropped_count
    examples = f" as {format_count(len(dataset), 'example')}" if len(dataset) != kept_count else ""
    yield "Rows", f"{dataset.row_count:,} read, {kept_count:,} kept{examples}, {dropped_count:,} dropped"
    yield from _describe_drop_reasons(dataset.drop_counts)
    if dataset.duplicate_completion_count:
        yield "Repeated answers", f"{dataset.duplicate_completion_count:,} merged with identical completions"


def _describe_drop_reasons(drop_counts: Counter[str]) -> Iterator[Line]:
    return (("", f"{count:,}: {reason}") for reason, count in drop_counts.most_common())


def _make_completion_headings(example: Example) -> list[str]:
    if len(example.comparisons) == 1:
        chosen_index, _, preference = example.comparisons[0]
        if preference == 0.5:
            return ["tied", "tied"]
        chosen_heading = "chosen" if preference == 1 else f"chosen (with probability {preference:.3g})"
        return [chosen_heading, "rejected"] if chosen_index == 0 else ["rejected", chosen_heading]
    completion_count = len(example.completions)
    if completion_count == 1:
        return [{True: "good completion", False: "bad completion", None: "completion"}[example.is_desirable]]
    win_counts = Counter(chosen for chosen, _, preference in example.comparisons if preference > 0.5)
    return [
        f"completion {index + 1} of {completion_count}"
        + (f" (beats {win_counts[index]})" if win_counts else "")
        for index in range(completion_count)
    ]


def _format_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n".join(f"{message['role']}: {_format_message(message)}" for message in text)


def _format_message(message: Message) -> str:
    if isinstance(content := message["content"], list):
        parts = (
            part | {"text": f"[image {part['path']}]"} if media.is_image_part(part) else part
            for part in content
        )
        message = message | {"content": media.describe_content(list(parts))}
    return serialize_text([message], message["role"])


def _quote_block(text: str) -> str:
    """Prefix each line with a bar, so that user text cannot imitate a line of the report."""
    if len(text) > _MAX_SAMPLE_CHARACTERS:
        half = _MAX_SAMPLE_CHARACTERS // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
    return "\n".join(f"    | {line}" for line in escape_control_characters(text).split("\n"))


def _format_table(lines: list[Line]) -> str:
    label_width = max(len(label) for label, _ in lines) + 2
    return "\n".join(f"{label:{label_width}}{escape_control_characters(value)}" for label, value in lines)


def _format_finding(finding: Finding, noun: str, dataset: ExampleDataset, qualifier: str = "") -> str:
    location = f", first at {dataset[finding.first_index].location}" if finding.occurrence_count else ""
    return f"{format_count(finding.occurrence_count, noun)}{qualifier}{location}"


def _format_rate(rate: Rate) -> str:
    value, low, high = rate.estimate
    return f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"


def _is_biased(rate: Rate) -> bool:
    """Whether the rate differs from 0.5 significantly, and by at least `_MIN_REPORTED_BIAS`."""
    value, low, high = rate.estimate
    return not low <= 0.5 <= high and abs(value - 0.5) >= _MIN_REPORTED_BIAS
