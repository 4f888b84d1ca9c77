"""Fills the report's template."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup

from preferent import rendering
from preferent.runs import reporting
from preferent.runs.reporting import plots, samples
from preferent.runs.reporting.comparison import Comparison, summarize_comparisons
from preferent.runs.reporting.run_record import RunRecord
from preferent.runs.reporting.settings import build_setting_tables
from preferent.runs.reporting.svg_chart import COLOR_COUNT

_STAGE_FIGURE_TITLES = ("held-out calibration", "reward against KL", "reward", "loss", "accuracy", "length")


def render_page(runs: Sequence[RunRecord], comparisons: Sequence[Comparison]) -> str:
    html = _load_template().render(
        runs=runs,
        comparisons=comparisons,
        headline=summarize_comparisons(comparisons),
        settings=build_setting_tables([run.config for run in runs]),
    )
    return html.encode(errors="backslashreplace").decode()  # A path may contain lone surrogates.


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader(reporting.__name__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    stylesheets = files(rendering) / "messages.css", files(reporting) / "report.css"
    environment.globals |= {
        "stylesheet": Markup("".join(path.read_text(encoding="utf-8") for path in stylesheets)),
        "COLOR_COUNT": COLOR_COUNT,
        "plots": plots,
        "samples": samples,
        "build_metric_rows": _build_metric_rows,
        "render_stage_figures": _render_stage_figures,
    }
    return environment.get_template("report.html")


def _build_metric_rows(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Return one row per held-out metric of any run, with an empty cell where a run lacks it."""
    columns = [run.summary.format_metrics() for run in runs]
    return {name: [column.get(name, "") for column in columns] for column in columns for name in column}


def _render_stage_figures(stage: RunRecord) -> Mapping[str, Markup]:
    figures = plots.render_figures([stage])
    return {
        title: figure for title, figure in figures.items() if title.partition(":")[0] in _STAGE_FIGURE_TITLES
    }
