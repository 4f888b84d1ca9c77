"""`annotate`: adds a dataset's questions to a label store, and serves the page until it is interrupted."""

import logging
import os
import signal
import sys
import threading
import time
import webbrowser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from preferent.annotation.config import AnnotateConfig, QuestionType
from preferent.annotation.guidelines import read_guidelines
from preferent.annotation.question_builder import QuestionBuilder
from preferent.annotation.server.runner import serve_store
from preferent.annotation.status import AnnotationStatus, compute_status, describe_retired_questions
from preferent.annotation.uncertainty import compute_priority, compute_uncertainties
from preferent.common.config import format_cli_flag, split_key_value
from preferent.common.formatting import format_count
from preferent.common.paths import split_source_path
from preferent.common.progress import iterate_batches
from preferent.data.errors import quote_value
from preferent.data.label_store.database import LABEL_STORE_SUFFIX
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore
from preferent.data.reader import read_dataset
from preferent.data.records import Example
from preferent.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)

_SCORING_BATCH_SIZE = 128


@dataclass(frozen=True)
class QuestionPlan:
    """How questions are built. The store records it, so that omitting an option later adds no questions."""

    question_type: QuestionType
    attributes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"ask": self.question_type, "attributes": self.attributes}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(values.get("ask", "auto"), values.get("attributes", []))


def run_annotation(config: AnnotateConfig) -> AnnotationStatus:
    with prepare_store(config) as store:
        with suppress(KeyboardInterrupt), serve_store(store, config.host, config.port) as url:
            print(f"Label at {url}", flush=True)  # On stdout, for scripts to read.
            logger.info("Each label is saved at once. Ctrl-C stops the server, and the same command resumes.")
            if sys.stdout.isatty() and (sys.platform != "linux" or os.environ.get("DISPLAY")):
                webbrowser.open(url)
            _wait_for_interrupt()
        logger.info(f"\nTrain on the labels with --data {store.path}")
        return compute_status(store, store.iterate_labels())


def prepare_store(config: AnnotateConfig) -> LabelStore:
    """Return the open store with the dataset's questions. An invalid dataset creates no store."""
    source_path, _ = split_source_path(config.data)
    headings, guidelines = _parse_attributes(config.attributes), read_guidelines(config.guidelines)
    plan = None
    if source_path and source_path.suffix == LABEL_STORE_SUFFIX:
        store_path, questions = source_path, _reprioritize_questions(config, source_path)
    else:
        dataset = read_dataset(config.data, config.columns)
        dataset.require_kind("unlabelled", "comparisons", "good/bad", "demonstrations", command="annotate")
        for note in dataset.format_drop_notes():
            logger.info(note)
        store_path = _resolve_store_path(config.store, source_path)
        plan = _resolve_plan(store_path, config.ask, list(headings))
        if config.model and (
            plan.question_type == "good-bad" or dataset.kind in ("good/bad", "demonstrations")
        ):
            raise ConfigError("--model prioritizes comparisons, and these questions are good/bad. Omit it.")
        builder = QuestionBuilder(dataset, store_path.resolve().parent, plan.question_type, plan.attributes)
        questions = builder.build_questions(_apply_reward_model(config, dataset))

    store = LabelStore(store_path)
    try:
        store.configure(overlap=config.overlap)
        new_count = store.add_questions(questions, retire_others=plan is not None)
        store.configure(
            guidelines=guidelines,
            headings={name: heading for name, heading in headings.items() if heading},
            plan=plan.to_dict() if plan else None,
        )
    except BaseException:
        store.close()
        raise
    progress = store.get_progress()
    order_note = ", ordered by uncertainty" if any(question.priority for question in questions) else ""
    logger.info(
        f"{store_path}: {format_count(progress.question_count, 'question')} "
        f"({new_count:,} new, {progress.done_count:,} done){order_note}."
    )
    if progress.retired_count:
        logger.info(describe_retired_questions(progress.retired_count))
    return store


def _resolve_store_path(requested_path: str | Path | None, source_path: Path | None) -> Path:
    if requested_path:
        return Path(requested_path).expanduser()
    if source_path is None:
        raise ConfigError(
            f"The data is not a local file, so --store is required, as in --store data{LABEL_STORE_SUFFIX}."
        )
    if source_path.is_dir():
        directory = source_path.resolve()
        return directory.with_name(directory.name + LABEL_STORE_SUFFIX)
    return source_path.with_name(source_path.name.removesuffix(".gz")).with_suffix(LABEL_STORE_SUFFIX)


def _resolve_plan(
    store_path: Path, question_type: QuestionType | None, attributes: list[str]
) -> QuestionPlan:
    """Fill the omitted options from the store's plan, if the store exists."""
    stored_plan = QuestionPlan.from_dict({})
    if store_path.exists():
        with LabelStore(store_path) as store:
            stored_plan = QuestionPlan.from_dict(store.get_settings().plan)
    return QuestionPlan(question_type or stored_plan.question_type, attributes or stored_plan.attributes)


def _reprioritize_questions(config: AnnotateConfig, store_path: Path) -> list[Question]:
    """Return the store's comparisons with the priorities of --model, or nothing without that option."""
    for name in ("store", "ask", "attributes", "columns"):
        if getattr(config, name):
            raise ConfigError(
                f"{store_path} already has its questions. Omit {format_cli_flag(name)}, or give the dataset."
            )
    with LabelStore(store_path, create=False) as store:
        if not config.model:
            return []
        questions = [question for question in store.iterate_questions() if not question.is_pointwise]
    examples = _apply_reward_model(config, [question.to_example() for question in questions])
    return [
        replace(
            question,
            priority=compute_priority(compute_uncertainties(example), range(len(example.completions))),
        )
        for question, example in zip(questions, examples, strict=True)
    ]


def _apply_reward_model(config: AnnotateConfig, examples: Sequence[Example]) -> Iterable[Example]:
    return _score_examples(examples, config.model, config.trust_remote_code) if config.model else examples


def _score_examples(
    examples: Sequence[Example], model: str | Path, trust_remote_code: bool
) -> Iterator[Example]:
    """Yield `examples` with their scores replaced by those of the reward model `model`."""
    # Imported here, so that `annotate` without --model does not load torch.
    from preferent.distributed.runtime import Runtime
    from preferent.text.data.batching import MicroBatcher
    from preferent.text.modeling.checkpoint_export import resolve_source
    from preferent.text.rollout.scorer import Scorer

    source = resolve_source(model, trust_remote_code)
    if not source.is_classifier:
        raise ModelError(
            f"--model {model} is not a reward model. Give a `preferent reward` run, or, to use a language "
            "model's uncertainty, annotate the file that `preferent judge` writes."
        )
    scorer = Scorer(source, MicroBatcher(Runtime("auto")))
    for batch in iterate_batches("Scoring", examples, _SCORING_BATCH_SIZE):
        for example, scores in zip(batch, scorer(batch), strict=True):
            yield replace(example, scores=tuple(scores.tolist()))


def _parse_attributes(items: Sequence[str]) -> dict[str, str]:
    """Return each attribute's heading, which is empty if the item is only a name."""
    headings: dict[str, str] = {}
    for item in items:
        name, heading = split_key_value("attributes", item, form="NAME[=QUESTION]", is_value_optional=True)
        if "," in name or name in headings:
            raise ConfigError(
                f"--attributes {quote_value(item)}: give each name once, separated by spaces, as in "
                '--attributes helpful "harmless=Which is less harmful?".'
            )
        headings[name] = heading
    return headings


def _wait_for_interrupt() -> None:
    """Block until SIGINT or SIGTERM, and raise KeyboardInterrupt for either."""
    previous_handler = None
    if threading.current_thread() is threading.main_thread():
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            time.sleep(3600)
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
