import numpy as np
import pytest
from scipy import stats

from preferent.runs.reporting.comparison import compare_pair, compare_runs, summarize_comparisons
from preferent.runs.reporting.run_record import RunRecord
from preferent.runs.reporting.settings import build_setting_tables
from preferent.runs.summary import format_estimate, read_summary
from tests.runs.reporting.stored_runs import make_rows, write_run

RNG = np.random.default_rng(0)
# The rows vary far more than the runs do, so only a paired comparison finds the lead.
LOW = RNG.normal(0, 10, 40)
HIGH = LOW + RNG.normal(0.3, 0.3, 40)


@pytest.fixture
def make_run(tmp_path):
    def write_and_read(name, rows=None, *args, **options):
        return RunRecord(0, name, read_summary(write_run(tmp_path / name, rows, *args, **options)))

    return write_and_read


@pytest.mark.parametrize(("metric", "leader"), [("reward", "high"), ("loss", "low")])
def test_lead_on_shared_rows_matches_paired_t_test(make_run, metric, leader):
    low = make_run("low", make_rows([99, *LOW], first_key=-1), metric)
    high = make_run("high", make_rows([*HIGH, -99])[::-1], metric)
    interval = stats.ttest_rel(HIGH, LOW).confidence_interval()
    for comparison in (compare_pair(low, high), compare_pair(high, low)):
        assert comparison.has_leader and comparison.text.startswith(f"{leader} leads")
        assert f"{format_estimate((HIGH - LOW).mean(), *interval)} on 40 shared" in comparison.text


def test_auc_lead_matches_mann_whitney_statistic(make_run):
    is_good = np.arange(40) % 3 == 0
    scores, labels = (LOW + 30 * is_good, LOW), np.where(is_good, "good", "bad").tolist()
    runs = [
        make_run(name, make_rows(values, labels), "auc") for name, values in zip("ab", scores, strict=True)
    ]
    first, second = (
        stats.mannwhitneyu(values[is_good], values[~is_good])[0] / (14 * 26) for values in scores
    )
    assert f"a leads b: the AUC is {first:.3f} against {second:.3f}" in compare_pair(*runs).text


def test_equal_differences_of_rate_get_wilson_interval(make_run):
    runs = make_run("a", make_rows([1] * 16), "accuracy"), make_run("b", make_rows([0] * 16), "accuracy")
    low = stats.binomtest(16, 16).proportion_ci(method="wilson").low
    assert f"a lead of 1.000 ({2 * low - 1:.3f} to 1.000)" in compare_pair(*runs).text


def test_episodes_with_other_seeds_are_compared_unpaired(make_run):
    runs = (
        make_run("a", make_rows(LOW), "mean_return"),
        make_run("b", make_rows(HIGH + 20, first_key=40), "mean_return"),
    )
    comparison = compare_pair(*runs)
    assert comparison.text.startswith("b leads a") and "not paired" in comparison.text


@pytest.mark.parametrize(
    ("first_values", "second_values", "summary", "expected"),
    [
        (LOW, LOW[::-1] + 0.1, {}, "which could be chance"),
        (LOW, LOW, {}, "no held-out row tells them apart"),
        (LOW[:5], LOW[:5] + 1, {}, "5 prompts are too few"),
        ([0] * 99, [1] * 5 + [0] * 94, {}, "differ on only 5 prompts"),
        (LOW, HIGH, {"collapsed": True}, "b has collapsed"),
    ],
)
def test_no_leader_is_named_without_evidence(make_run, first_values, second_values, summary, expected):
    comparison = compare_pair(
        make_run("a", make_rows(first_values)), make_run("b", make_rows(second_values), summary=summary)
    )
    assert not comparison.has_leader and expected in comparison.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rows": make_rows(HIGH, first_key=40)}, "other data"),
        ({"rows": make_rows(HIGH, ["flipped"] * 10 + [""] * 30)}, "other labels on 10 of their 40"),
        ({"rows": None}, "stores no results per row"),
        ({"metric": "accuracy"}, "other metrics"),
        ({"summary": {"contaminated": True}}, "rows that were trained on"),
        ({"fingerprints": {"reward": "g"}, "reward": "g"}, "other rewards (--reward is f and g)"),
        ({"result_fingerprints": {"reward": "2"}}, "other rewards (--reward f has other content)"),
        ({"reward_weights": [2]}, "other rewards"),
        ({"tools": ["t.py:search"]}, "other environments"),
        ({"max_new_tokens": 9}, "other time limits (--max-new-tokens is 8 and 9)"),
        ({"reward": "moved/f", "reward_weights": [1.0]}, "b leads a"),
        ({"rows": make_rows(HIGH, ["flipped"] + [""] * 39)}, "39 shared held-out rows (without 1"),
    ],
)
def test_comparison_names_each_obstacle(make_run, changes, expected):
    options = {"reward": "f", "reward_weights": [], "tools": [], "max_new_tokens": 8}
    options |= {"fingerprints": {"reward": "f"}, "result_fingerprints": {"reward": "1"}}
    first = make_run("a", make_rows(LOW), **options)
    comparison = compare_pair(first, make_run("b", **options | {"rows": make_rows(HIGH)} | changes))
    assert expected in comparison.text
    assert comparison.has_leader == comparison.is_comparable == ("cannot be compared" not in comparison.text)


def test_best_of_several_runs_is_compared_with_each_other_run(make_run):
    runs = [make_run(name, make_rows(values)) for name, values in (("a", LOW), ("b", HIGH + 1), ("c", HIGH))]
    assert summarize_comparisons(compare_runs(runs)) == "b leads each of the other 2 runs."
    comparisons = compare_runs([make_run("old"), *runs])
    assert [comparison.text.partition(":")[0] for comparison in comparisons] == [
        "b leads a",
        "b leads c",
        "a and old cannot be compared",
    ]


def test_nested_options_and_changed_content_are_differences():
    shared = {"data": "x.jsonl", "seed": 0, "lr": 1, "explicit_options": ["lr"]}
    first = {"env_options": ["g=9.8", "m=1"], "recipe": {"dpo": {"beta": 1}}, "fingerprints": {"data": "1"}}
    second = {"env_options": {"m": 1, "g": 2}, "recipe": {"dpo": {"beta": 2}}, "fingerprints": {"data": "2"}}
    tables = build_setting_tables([shared | first, shared | second | {"added_later": 3}])
    assert list(tables.differing) == ["data", "env_options.g", "recipe.dpo.beta"]
    assert len(set(tables.differing["data"])) == 2
    assert tables.explicit == {"lr": ["1"]}
    assert tables.remaining == {"seed": ["0"], "env_options.m": ["1"], "added_later": ["3"]}


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        ((2e-4, 1.5e-5, 3.85e-4), "0.000200 (1.50e-05 to 0.000385)"),
        ((0.6, 0.50002, 0.7), "0.60000 (0.50002 to 0.70000)"),
        ((123.4567, 0, 200), "123.457 (0 to 200.000)"),
    ],
)
def test_estimate_shows_significant_digits(estimate, expected):
    assert format_estimate(*estimate) == expected
