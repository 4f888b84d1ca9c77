"""`judge`: soft preference labels or scores from an LLM judge (RLAIF), with a trust report."""

import logging
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from preferent.common import atomic_io
from preferent.common.formatting import format_count
from preferent.common.progress import iterate_batches
from preferent.data.dataset import ExampleDataset
from preferent.data.layouts.comparisons import swap_side_columns
from preferent.data.reader import parse_columns, read_dataset
from preferent.data.records import Comparison, Example, compute_prompt_key
from preferent.data.writer import serialize_example, validate_output_path
from preferent.distributed.runtime import Runtime
from preferent.errors import RunDirectoryError
from preferent.runs.summary import serialize_estimates
from preferent.text.data.batching import MicroBatcher
from preferent.text.judges import prompt_templates
from preferent.text.judges.backend import SERVER_TOO_LONG
from preferent.text.judges.config import JudgeConfig
from preferent.text.judges.fingerprints import compute_trust_fingerprint
from preferent.text.judges.llm_judge import CompletionPair, LLMJudge, Verdict
from preferent.text.judges.trust_report import (
    CHANCE_VERDICT,
    TRUST_FORMAT_VERSION,
    JudgeStatistics,
    TrustReport,
    compare_scores,
    describe_label_sources,
    get_trust_path,
    read_trust_report,
)
from preferent.text.score import build_scored_rows

logger = logging.getLogger(__name__)

_BATCH_SIZE = 64
# Numbers of prompts with human labels.
_MIN_PROMPTS_FOR_STYLE_SELECTION = 20
_MAX_SELECTION_PROMPTS = 100
_MAX_EVALUATION_PROMPTS = 1000


class _PairSpec(NamedTuple):
    """Two completions of an example. `human_preference` is for the first, and NaN without a label."""

    first_index: int
    second_index: int
    human_preference: float
    columns: dict[str, Any]


class JudgeJob:
    def __init__(self, config: JudgeConfig) -> None:
        self._config = config
        self._output_path = Path(config.out).expanduser()
        self._dataset = read_dataset(config.data, parse_columns(config.columns), images="all")
        pointwise_kinds = ("good/bad", "demonstrations") if config.pointwise else ()
        self._dataset.require_kind("unlabelled", "comparisons", *pointwise_kinds, command="judge")
        self._human_labels = self._dataset if self._dataset.kind == "comparisons" else None
        if config.human_labels is not None:
            self._human_labels = read_dataset(config.human_labels, images="all")
            self._human_labels.require_kind("comparisons", command="judge --human-labels")
        runtime = Runtime(config.precision)
        self._distributed = runtime.distributed
        self._micro_batcher = MicroBatcher(runtime, config.token_budget)
        self._judge = LLMJudge(
            config.model, config, self._micro_batcher, Path(f"{self._output_path}.replies")
        )
        self._style: str = self._judge.backend.default_style if config.style == "auto" else config.style
        self._style_alignments: dict[str, float] = {}
        self._report = TrustReport({}, self._output_path)
        self._judge.require_columns(self._dataset)
        if self._human_labels and self._human_labels is not self._dataset:
            self._judge.require_columns(self._human_labels)
        if config.pointwise:
            template = prompt_templates.build_score_template(config)
        else:
            template = self._judge.build_pairwise_template(self._style)
        data_fingerprints = [
            dataset.fingerprint for dataset in (self._dataset, self._human_labels) if dataset
        ]
        self.fingerprint = compute_trust_fingerprint(
            config, template, data_fingerprints, self._judge.fingerprint
        )

    def execute(self, retry_missing: bool = True) -> TrustReport:
        """With `retry_missing`, a finished output gains the labels that the server failed to give."""
        with ExitStack() as locks:
            with self._distributed.broadcast_errors():
                stored_report = self._lock_output(locks) if self._distributed.is_main else None
            if stored_report := self._distributed.broadcast_object(stored_report):
                has_new_labels = retry_missing and self._retry_missing_labels(stored_report)
                if not has_new_labels:
                    logger.info(f"{self._output_path} is finished.")
                    return stored_report
            for note in self._dataset.format_drop_notes():
                logger.info(note)
            self._micro_batcher.write_rows(self._output_path, self._iterate_rows_and_write_report())
        return self._report

    def _lock_output(self, locks: ExitStack) -> TrustReport | None:
        """Lock the output file, and return its trust report if it is this job's finished output."""
        path = self._output_path
        stored_report = self._read_finished_report()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            locks.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
        except Timeout:
            raise RunDirectoryError(
                f"Another judge is writing {path}. Wait, or name another --out."
            ) from None
        except OSError as error:
            if stored_report:
                return stored_report  # A finished output may be in a read-only directory.
            raise RunDirectoryError(f"Cannot write {path}: {error.strerror}. Name another --out.") from error
        # Another judge may have finished just before the lock was acquired.
        return self._read_finished_report()

    def _read_finished_report(self) -> TrustReport | None:
        report = read_trust_report(self._output_path) if self._output_path.is_file() else None
        if report and report.get("fingerprint") == self.fingerprint:
            return report
        validate_output_path(self._output_path)
        return None

    def _retry_missing_labels(self, stored_report: TrustReport) -> bool:
        """Request the missing labels again. If that yields any, archive the output and return True."""
        missing_counts = stored_report.get("missing", {})
        retryable_reasons = missing_counts.keys() - {SERVER_TOO_LONG}
        if not self._config.server or not retryable_reasons:
            return False
        logger.info(
            f"{self._output_path} lacks {format_count(sum(missing_counts.values()), 'label')}. Retrying."
        )
        deque(self._iterate_rows(), maxlen=0)
        if self._report["labelled"] <= stored_report["labelled"]:
            return False
        if self._distributed.is_main:
            archive_path = archive_labels(self._output_path, "incomplete")
            logger.info(f"The earlier labels are now in {archive_path}.")
        return True

    def _iterate_rows_and_write_report(self) -> Iterator[dict[str, Any]]:
        """The report is written before the writer commits the rows, so that they never appear without it."""
        yield from self._iterate_rows()
        if self._distributed.is_main:
            atomic_io.write_json(get_trust_path(self._output_path), self._report)

    def _iterate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the output rows, and then set `self._report`."""
        backend, human_labels = self._judge.backend, self._human_labels
        backend.label_source_counts.clear()
        evaluation_keys = self._select_style(human_labels) if human_labels else set()
        statistics, evaluation_statistics = JudgeStatistics(), JudgeStatistics()
        build_rows = self._build_scored_rows if self._config.pointwise else self._build_comparison_rows
        for example, verdicts in self._iterate_verdicts(self._dataset, self._style, "Judging"):
            self._record_verdicts(statistics, example, verdicts)
            if human_labels is self._dataset and compute_prompt_key(example) in evaluation_keys:
                self._record_verdicts(evaluation_statistics, example, verdicts)
            if statistics.missing_counts.total() >= _BATCH_SIZE:
                statistics.require_any_label(backend)
            yield from build_rows(example, verdicts)
        statistics.require_majority_labeled(backend)
        if human_labels and human_labels is not self._dataset:
            evaluation_keys = set(sorted(evaluation_keys)[:_MAX_EVALUATION_PROMPTS])
            evaluation_statistics = self._evaluate_style(human_labels, evaluation_keys, self._style)
        self._report = self._build_report(statistics, evaluation_statistics)

    def _select_style(self, human_labels: ExampleDataset) -> set[int]:
        """Resolve --style auto, and return the keys of the prompts that remain for evaluation.

        Those exclude the prompts of the selection and of the few-shot examples.
        """
        few_shot_prompts = {example.prompt for example in self._judge.few_shot_examples} - {""}
        prompt_keys = {
            compute_prompt_key(example)
            for example in human_labels
            if CompletionPair.from_example(example, 0, 1).prompt not in few_shot_prompts
        }
        config = self._config
        is_style_fixed = config.pointwise or config.template or config.style != "auto"
        if is_style_fixed or len(prompt_keys) < _MIN_PROMPTS_FOR_STYLE_SELECTION:
            return prompt_keys
        # Take the highest keys, since training holds out the lowest.
        selection_size = min(len(prompt_keys) // 2, _MAX_SELECTION_PROMPTS)
        selection_keys = set(sorted(prompt_keys)[-selection_size:])
        alignments = self._style_alignments
        for style in prompt_templates.STYLES:
            if alignment := self._evaluate_style(human_labels, selection_keys, style).compute_alignment():
                alignments[style] = alignment.rate.value
        # The backend's default style wins a tie.
        self._style = max(
            alignments, key=lambda style: (alignments[style], style == self._style), default=self._style
        )
        return prompt_keys - selection_keys

    def _evaluate_style(
        self, human_labels: ExampleDataset, prompt_keys: set[int], style: str
    ) -> JudgeStatistics:
        statistics = JudgeStatistics()
        examples = [example for example in human_labels if compute_prompt_key(example) in prompt_keys]
        for example, verdicts in self._iterate_verdicts(examples, style, f"Evaluating the style {style}"):
            self._record_verdicts(statistics, example, verdicts)
        return statistics

    def _iterate_verdicts(
        self, examples: Collection[Example], style: str, progress_label: str
    ) -> Iterator[tuple[Example, list[Verdict]]]:
        """Yield each example with a verdict per completion if pointwise, and else per selected pair."""
        for batch in iterate_batches(progress_label, examples, _BATCH_SIZE):
            if self._config.pointwise:
                verdict_counts = [len(example.completions) for example in batch]
                verdicts = iter(self._judge.score_completions(batch))
            else:
                pairs_by_example = [_build_completion_pairs(example) for example in batch]
                verdict_counts = list(map(len, pairs_by_example))
                verdicts = iter(self._judge.compare_pairs(list(chain.from_iterable(pairs_by_example)), style))
            for example, verdict_count in zip(batch, verdict_counts, strict=True):
                yield example, list(islice(verdicts, verdict_count))

    def _record_verdicts(
        self, statistics: JudgeStatistics, example: Example, verdicts: list[Verdict]
    ) -> None:
        prompt_key = compute_prompt_key(example)
        statistics.add_verdicts(prompt_key, verdicts)
        for index, spec in enumerate(_select_pairs(example, self._config.pointwise)):
            if self._config.pointwise:
                verdict = compare_scores(verdicts[spec.first_index], verdicts[spec.second_index])
            else:
                verdict = verdicts[index]
            pair = CompletionPair.from_example(example, spec.first_index, spec.second_index)
            statistics.add_pair(prompt_key, pair, verdict, spec.human_preference)

    def _build_scored_rows(self, example: Example, verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
        scores = [None if verdict.missing_reason else round(verdict.value, 6) for verdict in verdicts]
        # A labeled example keeps its labels, and therefore its annotator.
        is_labeled = example.comparisons or example.is_desirable is not None
        judge_column = "scored_by" if is_labeled else "labeller"
        return [row | {judge_column: self._judge.name} for row in build_scored_rows(example, scores)]

    def _build_comparison_rows(self, example: Example, verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
        comparisons, comparison_columns = [], []
        for spec, verdict in zip(_select_pairs(example), verdicts, strict=True):
            if verdict.missing_reason:
                continue
            chosen_index, rejected_index, human_preference, _ = spec
            columns = example.extra_columns | spec.columns
            columns.pop("reasoning", None)
            is_swapped = verdict.value < 0.5
            if is_swapped:
                chosen_index, rejected_index = rejected_index, chosen_index
                human_preference = 1 - human_preference
                if example.comparisons:
                    columns = swap_side_columns(columns)
            if "labeller" in columns:
                columns["given_labeller"] = columns["labeller"]
            if example.comparisons:
                columns["given_preference"] = round(human_preference, 12)
            if verdict.reasonings:
                # Take the reasoning for the order in which the chosen completion came first.
                columns["reasoning"] = verdict.reasonings[-1] if is_swapped else verdict.reasonings[0]
            preference = round(max(verdict.value, 1 - verdict.value), 6)
            comparisons.append(Comparison(chosen_index, rejected_index, preference))
            comparison_columns.append(columns | {"labeller": self._judge.name})
        if not comparisons:
            return []
        return serialize_example(
            replace(
                example,
                comparisons=tuple(comparisons),
                extra_columns={},
                comparison_columns=tuple(comparison_columns),
            )
        )

    def _build_report(
        self, statistics: JudgeStatistics, evaluation_statistics: JudgeStatistics
    ) -> TrustReport:
        estimates = statistics.compute_bias_metrics()
        is_trusted, reason = statistics.check_order_consistency()
        conclusion = {True: "Consistent", False: CHANCE_VERDICT, None: "Not measured"}[is_trusted]
        if alignment := evaluation_statistics.compute_alignment():
            estimates, reason = alignment.estimates | estimates, alignment.reason
            is_trusted = bool(alignment.rate.low > 0.5)
            conclusion = "Better than chance" if is_trusted else CHANCE_VERDICT
        style = "own" if self._config.template else self._style
        content = {
            "format_version": TRUST_FORMAT_VERSION,
            "verdict": f"{conclusion}: {reason}",
            "trusted": is_trusted,
            "judge": self._judge.name,
            "style": "pointwise" if self._config.pointwise else style,
            "styles": self._style_alignments,
            "labelled": statistics.label_count,
            "missing": dict(statistics.missing_counts),
            "read_from": dict(sorted(self._judge.backend.label_source_counts.items())),
            "eval": serialize_estimates(estimates),
            "notes": statistics.get_notes() + describe_label_sources(self._judge.backend),
            "fingerprint": self.fingerprint,
        }
        return TrustReport(content, self._output_path)


def _select_pairs(example: Example, is_pointwise: bool = False) -> list[_PairSpec]:
    """Return the example's comparisons or, without any, each completion with its four neighbors in a ring.

    Scores and rankings imply all comparisons. Those are also reduced to the ring, which keeps the cost
    linear, except for a pointwise judge, whose cost does not depend on the number of pairs.
    """
    count = len(example.completions)
    ring = {tuple(sorted((index, (index + offset) % count))) for index in range(count) for offset in (1, 2)}
    if not example.comparisons:
        return [_PairSpec(first, second, np.nan, {}) for first, second in sorted(ring) if first != second]
    all_columns: Sequence[dict[str, Any]] = example.comparison_columns or [{}] * len(example.comparisons)
    specs = [
        _PairSpec(*comparison, columns)
        for comparison, columns in zip(example.comparisons, all_columns, strict=True)
    ]
    distinct_pairs = {frozenset((spec.first_index, spec.second_index)) for spec in specs}
    if is_pointwise or len(distinct_pairs) < comb(count, 2):
        return specs
    return [spec for spec in specs if tuple(sorted((spec.first_index, spec.second_index))) in ring]


def _build_completion_pairs(example: Example) -> list[CompletionPair]:
    return [
        CompletionPair.from_example(example, spec.first_index, spec.second_index, spec.columns)
        for spec in _select_pairs(example)
    ]


def archive_labels(labels_path: Path, prefix: str) -> Path:
    """Rename the labels and their trust report to PREFIX-NAME. The response cache stays, to be reused."""
    archive_path = labels_path.with_name(f"{prefix}-{labels_path.name}")
    labels_path.replace(archive_path)
    get_trust_path(labels_path).replace(get_trust_path(archive_path))
    return archive_path


def judge(config: JudgeConfig) -> TrustReport:
    return JudgeJob(config).execute()
