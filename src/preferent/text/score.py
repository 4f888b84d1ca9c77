"""The `score` command: writes a dataset in the canonical layout, with a score for each completion."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from preferent.common.progress import iterate_batches
from preferent.data.reader import parse_columns, read_dataset
from preferent.data.records import Example
from preferent.data.writer import serialize_example
from preferent.distributed.runtime import Runtime
from preferent.text.config import ScoreConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.rollout.scorer import Scorer

logger = logging.getLogger(__name__)

EXAMPLES_PER_BATCH = 128


def score_data(config: ScoreConfig) -> Path:
    data = read_dataset(config.data, parse_columns(config.columns))
    data.require_kind("comparisons", "good/bad", "unlabelled", "demonstrations", command="score")
    for note in data.format_drop_notes():
        logger.info(note)
    batcher = MicroBatcher(Runtime(config.precision), config.token_budget)

    def iterate_scored_rows() -> Iterator[dict[str, Any]]:
        source = resolve_source(config.model, config.trust_remote_code, config.quantize)
        scorer = Scorer(source, batcher, config.label, config)
        for batch in iterate_batches("Scoring", data, EXAMPLES_PER_BATCH):
            for example, scores in zip(batch, scorer(batch), strict=True):
                yield from build_scored_rows(example, scores.tolist())
        for note in scorer.get_notes():
            logger.info(note)

    return batcher.write_rows(config.out, iterate_scored_rows())


def build_scored_rows(example: Example, scores: Sequence[float | None]) -> list[dict[str, Any]]:
    """Serialize `example` with one score per completion. A ranking gives one row per comparison."""
    score_columns: list[dict[str, Any]]
    if example.comparisons:
        score_columns = [
            {"score_chosen": scores[chosen], "score_rejected": scores[rejected]}
            for chosen, rejected, _ in example.comparisons
        ]
    elif len(scores) == 2:
        score_columns = [{"score_a": scores[0], "score_b": scores[1]}]
    else:
        score_columns = [{"score": scores[0]} if len(scores) == 1 else {"scores": scores}]
    return [row | columns for row, columns in zip(serialize_example(example), score_columns, strict=True)]
