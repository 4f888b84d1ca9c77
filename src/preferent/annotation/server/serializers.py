"""The JSON that the page receives. For blinding, it omits model names, file names and earlier labels."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

from preferent.annotation.status import compute_status
from preferent.data.label_store.agreement import compute_agreement
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.media_identity import make_media_name
from preferent.data.label_store.records import Label, Question
from preferent.data.label_store.store import LabelStore
from preferent.rendering.messages import MessageRenderer, format_preview

JsonObject = dict[str, Any]

_MAX_DISAGREEMENTS = 10
_INSTRUCTIONS_BY_COMPLETION_COUNT = {1: "good or bad?", 2: "which is better?"}


def serialize_question(store: LabelStore, question: Question, display_order: Sequence[int]) -> JsonObject:
    """`prompt` and each of `completions` are HTML."""
    renderer = MessageRenderer(
        lambda part: (
            f"media/{make_media_name(store.salt, part['path'], question.media_digests[part['path']])}"
        )
    )
    completions = [
        renderer.render_completion(
            question.completions[index],
            "Completion" if question.is_pointwise else letter,
            bool(question.truncated and question.truncated[index]),
        )
        for letter, index in zip(ascii_uppercase, display_order, strict=False)
    ]
    return {
        "heading": store.get_heading(question.attribute) or _format_default_heading(question),
        "attribute": question.attribute,
        "prompt": renderer.render_prompt(question.prompt, question.tools),
        "completions": completions,
    }


def serialize_agreement(store: LabelStore, session: AnnotatorSession) -> JsonObject:
    """Other annotators' votes are included only for questions on which this annotator has voted."""
    disagreements: deque[tuple[Label, Sequence[int]]] = deque(maxlen=_MAX_DISAGREEMENTS)

    def record_disagreements(labels: Iterable[Label]) -> Iterator[Label]:
        """Pass `labels` through, so that the store is read only once."""
        for label in labels:
            session_vote = next(
                (vote for vote in label.votes if vote.annotator.casefold() == session.normalized_name), None
            )
            if session_vote and any(compute_agreement(session_vote, vote) < 1 for vote in label.votes):
                disagreements.appendleft((label, session_vote.display_order))
            yield label

    status = compute_status(store, record_disagreements(store.iterate_labels()))
    return {
        "summary": status.format_summary(),
        "tables": status.build_tables(),
        "disagreements": [_serialize_label(store, label, order) for label, order in disagreements],
    }


def _serialize_label(store: LabelStore, label: Label, display_order: Sequence[int]) -> JsonObject:
    votes = [[vote.annotator, [vote.scores[index] for index in display_order]] for vote in label.votes]
    return serialize_question(store, label.question, display_order) | {
        "votes": votes,
        "preview": format_preview(label.question.prompt),
    }


def _format_default_heading(question: Question) -> str:
    attribute = question.attribute
    if attribute.endswith("?"):
        return attribute
    instruction = _INSTRUCTIONS_BY_COMPLETION_COUNT.get(len(question.completions), "rank these, best first")
    heading = f"{attribute.rstrip('.')}: {instruction}" if attribute else instruction
    return heading[0].upper() + heading[1:]
