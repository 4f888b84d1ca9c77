"""`labels status`: progress and agreement, as tables for both the terminal and the page."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from preferent.annotation.config import StatusConfig
from preferent.common.formatting import escape_control_characters, format_count
from preferent.common.statistics import Estimate
from preferent.data.label_store.agreement import AgreementStatistics, compute_agreement_statistics
from preferent.data.label_store.records import Label
from preferent.data.label_store.store import LabelStore, Progress
from preferent.data.records import NO_ATTRIBUTE

type Table = list[list[str]]  # The header row comes first.

_ATTRIBUTE_HEADER = ["Attribute", "Labeled", "Overlapping", "Agreement", "Chance agreement"]
_ANNOTATOR_HEADER = ["Annotator", "Labels", "Skips", "Overlapping", "Agreement", "Prefers A"]


@dataclass(frozen=True)
class AnnotationStatus:
    progress: Progress
    overlap: float
    attributes: dict[str, AgreementStatistics]
    annotators: dict[str, AgreementStatistics]
    skip_counts: dict[str, int]

    def format_summary(self) -> str:
        progress = self.progress
        skips = f", {format_count(progress.skip_count, 'skip')}" if progress.skip_count else ""
        summary = (
            f"{progress.done_count:,} of {progress.question_count:,} questions done at overlap "
            f"{self.overlap:g}; {progress.labeled_count:,} labeled{skips}."
        )
        if progress.retired_count:
            summary += f" {describe_retired_questions(progress.retired_count)}"
        if any(statistics.agreements for statistics in self.attributes.values()):
            return f"{summary} Confidence intervals are 95%."
        return f"{summary} Agreement is unknown until two annotators label the same question (--overlap)."

    def build_tables(self) -> list[Table]:
        """Return the table of attributes and the table of annotators, omitting an empty one."""
        attribute_rows = [
            [
                name or NO_ATTRIBUTE,
                f"{statistics.label_count:,}",
                f"{statistics.overlapping_count:,}",
                _format_rate(statistics.agreement),
                f"{statistics.chance_agreement:.0%}" if statistics.agreements else "-",
            ]
            for name, statistics in self.attributes.items()
        ]
        # An annotator who has only skipped has no statistics.
        annotators = {name: AgreementStatistics() for name in self.skip_counts} | self.annotators
        annotator_rows = [
            [
                name,
                f"{statistics.label_count:,}",
                f"{self.skip_counts.get(name, 0):,}",
                f"{statistics.overlapping_count:,}",
                _format_rate(statistics.agreement),
                _format_rate(statistics.first_position_rate),
            ]
            for name, statistics in sorted(annotators.items())
        ]
        sections = [(_ATTRIBUTE_HEADER, attribute_rows), (_ANNOTATOR_HEADER, annotator_rows)]
        return [[header, *rows] for header, rows in sections if rows]

    def __str__(self) -> str:
        return "\n\n".join([self.format_summary(), *map(_format_table, self.build_tables())])


def describe_retired_questions(count: int) -> str:
    return f"{format_count(count, 'question')} no longer in the data left the queue, and any votes are kept."


def compute_status(store: LabelStore, labels: Iterable[Label]) -> AnnotationStatus:
    progress, overlap = store.get_progress(), store.get_settings().overlap
    by_attribute, by_annotator = compute_agreement_statistics(labels)
    return AnnotationStatus(progress, overlap, by_attribute, by_annotator, store.count_skips())


def read_status(config: StatusConfig) -> AnnotationStatus:
    with LabelStore(config.store, create=False) as store:
        return compute_status(store, store.iterate_labels())


def _format_rate(estimate: Estimate | None) -> str:
    return "{:.0%} ({:.0%} to {:.0%})".format(*estimate) if estimate else "-"


def _format_table(table: Table) -> str:
    rows = [[_format_cell(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in rows)


def _format_cell(text: str) -> str:
    return escape_control_characters(text).replace("\n", " ").replace("\t", " ")
