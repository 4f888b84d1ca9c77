"""The report's figures: a curve for each logged metric, the calibration, and reward against KL."""

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from preferent.runs.reporting.run_record import RunRecord
from preferent.runs.reporting.svg_chart import Curve, render_chart

EVALUATION_PREFIX = "eval/"
_FIRST_METRICS = ("win_rate", "return", "teacher_kl", "reward", "loss", "accuracy")
_LAST_METRICS = ("grad_norm", "lr", "tokens_per_second", "mfu", "peak_memory_gib")
_TITLES = {
    "return": "learning curve: return in training",
    "kl": "KL",
    "teacher_kl": "KL from the teacher",
    "lr": "learning rate",
    "mfu": "MFU",
    "peak_memory_gib": "peak memory (GiB)",
    "cut_share": "fraction truncated",
}


def render_figures(runs: Sequence[RunRecord]) -> dict[str, Markup]:
    """Return the figures by title. A metric `eval/NAME` is drawn in the figure of `NAME`."""
    names = dict.fromkeys(name.removeprefix(EVALUATION_PREFIX) for run in runs for name in run.metrics)
    first_names, last_names = (
        [name for name in group if name in names] for group in (_FIRST_METRICS, _LAST_METRICS)
    )
    other_names = [name for name in names if name not in (*_FIRST_METRICS, *_LAST_METRICS, "step", "seconds")]
    step_label = "round" if all(run.stages for run in runs) else "step"
    charts = [
        (_TITLES.get(name, name.replace("_", " ")), step_label, list(_iterate_metric_curves(runs, name)))
        for name in (*first_names, *other_names, *last_names)
    ]
    charts[len(first_names) : len(first_names)] = [
        ("held-out calibration: accuracy by confidence", "confidence", _build_calibration_curves(runs)),
        ("reward against KL", "KL per completion", list(_iterate_reward_curves(runs))),
    ]
    return {title: render_chart(title, x_label, curves) for title, x_label, curves in charts if curves}


def _label_curve(runs: Sequence[RunRecord], run: RunRecord, description: str, is_default: bool = True) -> str:
    if len(runs) == 1:
        return description
    return f"{run.letter}: {run.short_name}" if is_default else f"{run.letter}: {description}"


def _iterate_metric_curves(runs: Sequence[RunRecord], name: str) -> Iterator[Curve]:
    for run in runs:
        if series := run.metrics.get(name):
            yield Curve(_label_curve(runs, run, name), run.index, sorted(series.items()))
        if series := run.metrics.get(EVALUATION_PREFIX + name):
            label = _label_curve(runs, run, f"{EVALUATION_PREFIX}{name} (held out)", is_default=False)
            yield Curve(label, run.index, sorted(series.items()), "dashed")


def _iterate_reward_curves(runs: Sequence[RunRecord]) -> Iterator[Curve]:
    """A run without a KL penalty logs no KL, so it has only its held-out points."""
    for run in runs:
        rewards, held_out = run.metrics.get("reward", {}), run.summary.get("eval", {})
        if points := [
            (kl, rewards[step]) for step, kl in run.metrics.get("kl", {}).items() if step in rewards
        ]:
            yield Curve(_label_curve(runs, run, "training"), run.index, sorted(points))
        if "reward_gain" in held_out and "kl" in held_out:
            points = [(0, held_out["reward_before"]), (held_out["kl"], held_out["reward"])]
            label = _label_curve(runs, run, "held out, before and after", is_default=False)
            yield Curve(label, run.index, points, "markers")


def _build_calibration_curves(runs: Sequence[RunRecord]) -> list[Curve]:
    curves = [
        Curve(
            _label_curve(runs, run, "accuracy, with its interval"),
            run.index,
            [(entry["stated"], entry["right"]) for entry in bins],
            intervals=[(entry["low"], entry["high"]) for entry in bins],
        )
        for run in runs
        if (bins := run.summary.get("calibration"))
    ]
    return [Curve("perfect calibration", None, [(0.5, 0.5), (1, 1)], "dashed"), *curves] if curves else []
