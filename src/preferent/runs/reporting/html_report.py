"""A self-contained HTML page for one run, or for a comparison of several.

`import preferent` imports this module, so the functions import Jinja and NumPy when they need them.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from preferent.common.atomic_io import write_text
from preferent.common.formatting import escape_control_characters
from preferent.errors import ConfigError, RunDirectoryError
from preferent.runs.stored_config import read_config
from preferent.runs.summary import Summary, read_summary

logger = logging.getLogger(__name__)

# Marks a file as a report, which `report` may overwrite.
_GENERATOR_TAG = b'<meta name="generator" content="preferent">'


def report(*runs: str | Path, out: str | Path = "report.html") -> Path:
    """Write one HTML page that compares runs, finished or not, and say which run leads.

    Args:
        runs: Run directories.
        out: The HTML file to write. An existing file is replaced only if it is a report.
    """
    if not runs:
        raise ConfigError("Name at least one run directory: preferent report RUN...")
    output_path = Path(out).expanduser()
    run_directories = [Path(run).expanduser() for run in runs]
    summaries = []
    for run_directory in run_directories:
        read_config(run_directory)  # Raises unless this is a run directory.
        summaries.append(read_summary(run_directory) or Summary({}, run_directory))
    _validate_output_path(output_path, run_directories)
    for finding in write_report(summaries, output_path):
        logger.info(escape_control_characters(finding))
    return output_path


def write_report(summaries: Sequence[Summary], output_path: Path) -> list[str]:
    """The summary of an unfinished run is empty. Return each such run's status, and the comparisons."""
    from preferent.runs.reporting.comparison import compare_runs
    from preferent.runs.reporting.page import render_page
    from preferent.runs.reporting.run_record import RunRecord

    names = _name_runs([summary.directory for summary in summaries])
    runs = [RunRecord(index, names[index], summary) for index, summary in enumerate(summaries)]
    comparisons = compare_runs(runs)
    write_text(output_path, render_page(runs, comparisons))
    statuses = [f"{run.name}: {run.verdict}" for run in runs if not run.summary]
    return statuses + [comparison.text for comparison in comparisons]


def _name_runs(directories: Sequence[Path]) -> list[str]:
    """Use as many trailing components of the paths as it takes to tell them apart."""
    paths = [directory.resolve() for directory in directories]
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [str(Path(*path.parts[-length:])) for path in paths]


def _validate_output_path(path: Path, run_directories: Sequence[Path]) -> None:
    if path.is_dir() or (path.exists() and _GENERATOR_TAG not in path.read_bytes()):
        raise RunDirectoryError(f"{path} exists and is not a report. Name another --out.")
    is_run_report = path.name == "report.html" and path.exists() and (path.parent / "config.json").exists()
    if is_run_report and [directory.resolve() for directory in run_directories] != [path.parent.resolve()]:
        raise RunDirectoryError(
            f"{path} is the report of the run in {path.parent.resolve()}. Name another --out."
        )
    if any(parent.is_file() for parent in path.parents):
        raise RunDirectoryError(f"--out {path} has a file among its parents. Name another.")
