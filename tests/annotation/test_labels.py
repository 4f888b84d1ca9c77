"""From a dataset through its questions and their votes to training rows."""

import random
from uuid import uuid4

import pytest

import preferent
from preferent.annotation.guidelines import read_guidelines
from preferent.data import media
from preferent.data.label_store.agreement import compute_agreement_statistics
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.records import Label, Question, Vote
from preferent.data.reader import read_dataset
from preferent.data.writer import serialize_example
from preferent.errors import ConfigError, DataError, RunDirectoryError
from tests import tiny
from tests.annotation.scripted import (
    make_unlabeled_pairs,
    score_politeness,
    score_rudeness,
    submit_votes,
    write_ball_media,
)


def read_canonical_rows(source):
    return [row for example in read_dataset(source) for row in serialize_example(example)]


def test_votes_aggregate_into_soft_label_in_any_display_order(build_store):
    store = build_store(make_unlabeled_pairs(12), overlap=4)
    score_functions = {
        "s1": score_politeness,
        "s2": score_politeness,
        "s3": score_rudeness,
        "s4": lambda _: 0,
    }
    for name, score_function in score_functions.items():
        submit_votes(store, name, score_function)
    rows = read_canonical_rows(store.path)
    assert {(row["chosen"][:6], row["preference"]) for row in rows} == {("please", 0.625)}
    assert rows[0]["votes"] == [1, 1, 0, 0.5]
    display_orders = {tuple(vote.display_order) for label in store.iterate_labels() for vote in label.votes}
    assert display_orders == {(0, 1), (1, 0)}


def test_export_matches_store_and_does_not_overwrite(build_store, tmp_path):
    store = build_store(make_unlabeled_pairs(5))
    submit_votes(store, limit=3)
    result = preferent.labels.export(store.path, out=tmp_path / "out.jsonl")
    assert result.row_count == 3
    assert tiny.read_rows(result.out) == read_canonical_rows(store.path)
    with pytest.raises(RunDirectoryError, match="exists"):
        preferent.labels.export(store.path, out=result.out)


def test_ranking_expands_to_pairs_in_one_group(build_store):
    store = build_store([{"prompt": "Q", "responses": ["bb", "a", "ccc", "dd"]}])
    submit_votes(store, score_function=len)
    rows = read_canonical_rows(store.path)
    assert {(row["chosen"], row["rejected"]) for row in rows if "preference" not in row} == {
        *[("ccc", other) for other in ("a", "bb", "dd")],
        *[(other, "a") for other in ("bb", "dd")],
    }
    assert [row["preference"] for row in rows if "preference" in row] == [0.5]
    assert len({row["group"] for row in rows}) == 1


def test_pointwise_labels_use_majority_and_drop_even_split(build_store):
    store = build_store(make_unlabeled_pairs(2), ask="good-bad", overlap=2)
    submit_votes(store, "s1")
    submit_votes(store, "s2", lambda completion: score_politeness(completion) or int(completion == "no 1"))
    dataset = read_dataset(store.path)
    labels = {(example.completions[0], example.is_desirable) for example in dataset}
    assert labels == {("please 0", True), ("please 1", True), ("no 0", False)}
    assert (dataset.kind, dataset.drop_counts.total()) == ("good/bad", 1)


def test_store_with_several_attributes_requires_selection(build_store):
    store = build_store(make_unlabeled_pairs(3), attributes=("kind", "short=Which is shorter?"))
    submit_votes(store)
    with pytest.raises(DataError, match="several attributes"):
        read_dataset(store.path).require_kind("comparisons", command="dpo")
    assert [row["attribute"] for row in read_canonical_rows(f"{store.path}:short")] == ["short"] * 3
    with pytest.raises(DataError, match="Choose from"):
        read_dataset(f"{store.path}:long")


def test_labels_are_preserved_when_dataset_is_extended_and_shuffled(build_store):
    submit_votes(build_store(make_unlabeled_pairs(3)))
    swapped_rows = [
        row | {"response_a": row["response_b"], "response_b": row["response_a"]}
        for row in make_unlabeled_pairs(5)
    ]
    store = build_store(swapped_rows[::-1])
    assert store.get_progress()[:3] == (5, 3, 3)
    assert {question.prompt for question in submit_votes(store)} == {"Q3", "Q4"}


def test_omitted_options_default_to_stored_plan(build_store):
    store = build_store(make_unlabeled_pairs(2), ask="good-bad", attributes=("kind",))
    assert store.get_settings().plan == {"ask": "good-bad", "attributes": ["kind"]}
    assert build_store(make_unlabeled_pairs(2)).get_progress().question_count == 4


def test_overlap_counts_distinct_annotators_and_excludes_skips(build_store):
    store = build_store(make_unlabeled_pairs(4), overlap=2)
    assert len(submit_votes(store, "s1")) == 4
    assert len(submit_votes(store, " S1")) == 0
    assert len(submit_votes(store, "s2", score_function=None)) == 4
    assert len(submit_votes(store, "s3")) == 4
    assert len(submit_votes(store, "s4")) == 0


def test_skips_are_counted_apart_from_votes(build_store):
    store = build_store(make_unlabeled_pairs(12), overlap=2)
    submit_votes(store, "s1")
    submit_votes(store, "s2", score_function=None)
    assert "0 of 12 questions done at overlap 2; 12 labeled, 12 skips." in str(
        preferent.labels.status(store.path)
    )
    assert store.get_settings().vote_count == 12
    assert store.get_progress().pending_count == 0  # A run does not wait for a skipped question.


def test_removed_questions_leave_queue_keep_votes_and_can_return(build_store):
    rows = make_unlabeled_pairs(4)
    submit_votes(build_store(rows, overlap=2), "s1", limit=1)
    store = build_store(rows[2:], overlap=3)
    assert store.get_settings()[2:4] == (0, 6)
    assert [row["prompt"] for row in read_canonical_rows(store.path)] == ["Q0"]
    assert "2 questions no longer in the data" in str(preferent.labels.status(store.path))
    assert [question.prompt for question in submit_votes(store, "s1")] == ["Q2", "Q3"]
    store = build_store(rows)
    assert store.get_settings()[2:4] == (3, 12)
    assert [question.prompt for question in submit_votes(store, "s1")] == ["Q1"]


def test_corrected_attribute_replaces_its_questions(build_store):
    rows = make_unlabeled_pairs(2)
    submit_votes(build_store(rows, attributes=("helpfull", "knid")), limit=1)
    store = build_store(rows, attributes=("helpful",))
    assert store.get_attributes().keys() == {"helpful", "helpfull"}
    assert len(read_canonical_rows(f"{store.path}:helpfull")) == 1
    assert [question.attribute for question in submit_votes(store)] == ["helpful"] * 2


def test_label_follows_image_content_and_not_its_path(build_store, tmp_path):
    def build_from_files(*names):
        first, second = map(media.make_image_completion, names)
        row = {"prompt": "A red ball", "response_a": first, "response_b": second}
        return build_store(tiny.write_rows(tmp_path / "balls.jsonl", [row]))

    def list_chosen_paths(store):
        return [row["chosen"][0]["content"][0]["path"] for row in read_canonical_rows(store.path)]

    write_ball_media(tmp_path / "a.png", "red")
    write_ball_media(tmp_path / "b.png", "blue")
    submit_votes(build_from_files("a.png", "b.png"), score_function=lambda text: int("a.png" in str(text)))

    (tmp_path / "a.png").rename(tmp_path / "moved.png")
    store = build_from_files("b.png", "moved.png")
    assert (store.get_progress()[:2], list_chosen_paths(store)) == ((1, 1), ["moved.png"])

    write_ball_media(tmp_path / "moved.png", "green")
    assert not list(store.iterate_labels())
    store = build_from_files("b.png", "moved.png")
    assert (store.get_progress()[:2], list(store.iterate_labels())) == ((1, 0), [])

    write_ball_media(tmp_path / "restored.png", "red")
    assert list_chosen_paths(build_from_files("restored.png", "b.png")) == ["restored.png"]


def test_position_bias_interval_counts_pair_once_across_attributes():
    rng, labels = random.Random(0), []
    for pair_index in range(30):
        votes = [Vote(f"s{index}", [1, 0], rng.sample([0, 1], 2)) for index in range(200)]
        labels += [
            Label(Question(str(pair_index), "Q", ["a", "b"], attribute), [vote])
            for attribute in "abcd"
            for vote in votes
        ]
    _, by_annotator = compute_agreement_statistics(labels)
    rates = [statistics.first_position_rate for statistics in by_annotator.values()]
    assert sum(not rate.low <= 0.5 <= rate.high for rate in rates) <= 0.08 * len(rates)


@pytest.mark.parametrize("name", ["علی\u200cرضا", "ශ්\u200dරී", "山田\u3000太郎", "\u200fנועה", "👩\u200d💻"])
def test_annotator_name_may_use_any_script(build_store, name):
    store = build_store(make_unlabeled_pairs(1))
    assert AnnotatorSession(store, name).submit_vote(uuid4().hex, 1, [1, 0])
    assert list(preferent.labels.status(store.path).annotators) == [
        name.replace("\u3000", " ").replace("\u200f", "")
    ]


@pytest.mark.parametrize("name", ["", "\u200c\u200f", "a\x1b", "x" * 61])
def test_blank_or_unprintable_annotator_name_is_rejected(build_store, name):
    with pytest.raises(DataError, match="not a valid annotator name"):
        AnnotatorSession(build_store(make_unlabeled_pairs(1)), name)


@pytest.mark.parametrize(
    "text",
    [
        "请选择更准确的回答。",
        "选择更好的",
        "好/坏",
        "Prefer yes/no answers",
        "Short.",
        "Follow STYLE.md.",
        "a b " * 999,
        "",
    ],
)
def test_guidelines_sentence_is_text(text):
    assert read_guidelines(text) == text


@pytest.mark.parametrize(
    "path", ["my guidelines.md", "指南.txt", "guidelines", "./a b", "my docs/rules v2", "my docs"]
)
def test_guidelines_path_must_be_readable_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my docs").mkdir()
    with pytest.raises(ConfigError, match="cannot be read"):
        read_guidelines(path)
    (tmp_path / "my notes").write_text("Be brief.\n")
    assert read_guidelines("my notes") == "Be brief."


def test_fractional_overlap_is_mean_of_required_votes(build_store):
    assert 440 < build_store(make_unlabeled_pairs(400), overlap=1.2).get_settings().required_votes < 520


def test_status_reports_agreement_and_chance_level(build_store):
    store = build_store(make_unlabeled_pairs(8), overlap=2)
    submit_votes(store, "s1")
    submit_votes(store, "s2", limit=6)
    submit_votes(store, "s2", score_rudeness)
    status = preferent.labels.status(store.path)
    statistics = status.attributes[""]
    assert (statistics.agreement.value, statistics.chance_agreement) == (0.75, 0.5)
    assert "8 of 8 questions done" in str(status)


@pytest.mark.parametrize(
    "label_columns",
    [
        [{"preference": preference} for preference in (0.99, 0.55, 0.8)],
        [{"score_chosen": score, "score_rejected": 0} for score in (5, 0.1, -2)],
    ],
)
def test_questions_are_ordered_by_uncertainty_and_drop_old_labels(build_store, label_columns):
    rows = [
        {"prompt": f"Q{index}", "chosen": "no", "rejected": "please"} | columns
        for index, columns in enumerate(label_columns)
    ]
    store = build_store(rows)
    assert [question.prompt for question in submit_votes(store)] == ["Q1", "Q2", "Q0"]
    column_names = {tuple(row) for row in read_canonical_rows(store.path)}
    assert column_names == {("prompt", "chosen", "rejected", "key", "labeller")}


def test_reward_model_orders_questions_by_score_margin(build_store, train, tmp_path):
    run_directory, rows = train("reward"), tiny.make_pairs(6)
    preferent.score(model=run_directory, data=rows, out=tmp_path / "scored.jsonl")
    scored_rows = tiny.read_rows(tmp_path / "scored.jsonl")
    scored_rows.sort(key=lambda row: abs(row["score_chosen"] - row["score_rejected"]))
    questions = submit_votes(build_store(rows, model=run_directory))
    assert [question.prompt for question in questions] == [row["prompt"] for row in scored_rows]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"overlap": 0.5}, ConfigError, "greater than or equal to 1"),
        ({"attributes": ("a,b",)}, ConfigError, "separated by spaces"),
        ({"guidelines": "absent.md"}, ConfigError, "cannot be read"),
        ({"store": None}, ConfigError, "--store"),
        ({"data": [{"prompt": "Q"}]}, DataError, "prompts without"),
    ],
)
def test_invalid_options_create_no_store(build_store, tmp_path, options, error_type, message):
    with pytest.raises(error_type, match=message):
        build_store(**{"data": make_unlabeled_pairs(2)} | options)
    assert not list(tmp_path.iterdir())
