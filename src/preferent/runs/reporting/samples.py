"""The text that a report's reader browses: held-out rows, example completions and training rollouts."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from markupsafe import Markup

from preferent.common.formatting import format_count
from preferent.data import images, media
from preferent.data.errors import RowError
from preferent.errors import DataError
from preferent.rendering.elements import build_element
from preferent.rendering.messages import MessageRenderer, format_preview, render_image
from preferent.runs.held_out import HeldOutRow, describe_content
from preferent.runs.reporting.comparison import Comparison, RowLead
from preferent.runs.reporting.pairing import METRIC_NAMES
from preferent.runs.reporting.run_record import RunRecord, iterate_log_entries
from preferent.runs.summary import format_number

_EXTREME_ROW_COUNT = 8
_MAX_STEP_COUNT = 20
_MAX_ROLLOUT_SAMPLES, _MIN_SAMPLES_PER_STEP = 240, 4
_PREVIEW_SIDE = 384
_PREVIEW_URL_PREFIX = "data:image/jpeg;base64,"


class Sample(NamedTuple):
    """A line of `value` and `preview`, which unfolds to `body`."""

    value: str
    preview: str
    body: Markup


class SampleGroup(NamedTuple):
    title: str
    samples: list[Sample]


def build_held_out_groups(run: RunRecord) -> list[SampleGroup]:
    """Return the rows that gained most, and those that lost most."""
    if not run.held_out:
        return []
    directory = Path(run.held_out.media_directory)
    rows = sorted(run.held_out.rows, key=lambda row: -row.gain)
    gains, losses = _select_extremes(rows, lambda row: row.gain)
    groups = {"Gained most": gains, "Lost most": losses}
    if not losses and len(rows) > len(gains):
        groups["Gained least (no row lost)"] = rows[len(gains) :][::-1][:_EXTREME_ROW_COUNT]
    return [
        SampleGroup(title, [_build_row_sample(row.gain, [row], row.content, directory) for row in group])
        for title, group in groups.items()
        if group
    ]


def build_comparison_groups(comparison: Comparison) -> list[SampleGroup]:
    """Return the shared rows on which each of the two runs is furthest ahead."""
    runs, results = (comparison.first, comparison.second), comparison.first.held_out
    if not (results and comparison.rows):
        return []

    def build_sample(row: RowLead) -> Sample:
        content = row.first.content
        if (
            content
            and row.second.content
            and results.metric in ("reward", "win_rate", "teacher_kl")
            and content["completions"]
        ):
            content = _merge_final_completions(runs, [content, row.second.content])
        return _build_row_sample(
            abs(row.lead), [row.first, row.second], content, Path(results.media_directory)
        )

    rows = sorted(comparison.rows, key=lambda row: (-row.lead, row.second.gain - row.first.gain))
    return [
        SampleGroup(
            f"{run.letter} ({run.short_name}) is furthest ahead in {METRIC_NAMES[results.metric]}",
            list(map(build_sample, group)),
        )
        for run, group in zip(runs, _select_extremes(rows, lambda row: row.lead), strict=True)
        if group
    ]


def build_examples(run: RunRecord) -> list[Sample]:
    """Return the summary's completions of held-out prompts, before and after training."""
    samples = []
    for example in run.summary.get("examples", []):
        parts = [{"type": "image", "path": url} for url in example.get("images", [])]
        prompt = [{"role": "user", "content": [*parts, {"type": "text", "text": example["prompt"]}]}]
        completions, flags = {}, []
        for side in ("before", "after"):
            episode = example.get(f"{side}_episode") or {}
            reward = "" if episode.get("reward") is None else f": reward {format_number(episode['reward'])}"
            limit = ", reached the turn limit" if episode.get("reached_turn_limit") else ""
            completions[side + reward + limit] = episode.get("messages", example[side])
            flags.append(episode.get("truncated", False))
            prompt = prompt if parts else episode.get("prompt", prompt)
        body = _render_content(describe_content(prompt, completions, truncated=flags), run.directory)
        winner = f"winner: {example['winner']}" if "winner" in example else ""
        samples.append(Sample(winner, format_preview(example["prompt"]), body))
    return samples


def build_rollout_groups(run: RunRecord, run_count: int) -> list[SampleGroup]:
    """Return evenly spaced steps of `completions.jsonl`, each with completions from best to worst reward."""
    entries_by_step = defaultdict(list)
    for entry in iterate_log_entries(run.directory / "completions.jsonl"):
        entries_by_step[entry["step"]].append(entry)
    sample_budget = max(_MAX_ROLLOUT_SAMPLES // run_count, 2 * _MIN_SAMPLES_PER_STEP)
    steps = _select_evenly(
        sorted(entries_by_step), min(_MAX_STEP_COUNT, sample_budget // _MIN_SAMPLES_PER_STEP)
    )
    groups = []
    for step in steps:
        entries = sorted(
            entries_by_step[step],
            key=lambda entry: (entry.get("reward") is None, -(entry.get("reward") or 0)),
        )
        selected = _select_evenly(entries, sample_budget // len(steps))
        rewards = [entry["reward"] for entry in entries if entry.get("reward") is not None]
        title = f"Step {step:,}: " + (f"mean reward {format_number(fmean(rewards))}, " if rewards else "")
        title += f"{len(selected)} of " if len(selected) < len(entries) else ""
        title += format_count(len(entries), "completion")
        groups.append(SampleGroup(title, [_build_rollout_sample(entry, run.directory) for entry in selected]))
    return groups


def embed_media(run: RunRecord) -> dict[str, Markup]:
    """Return the GIF and PNG files in the run's directory that its summary lists, by caption."""
    paths = {
        caption: run.directory / Path(name).name for caption, name in run.summary.get("media", {}).items()
    }
    return {
        caption: render_image(
            f"data:image/{path.suffix[1:]};base64,{b64encode(path.read_bytes()).decode()}", caption
        )
        for caption, path in paths.items()
        if path.suffix in (".gif", ".png") and path.is_file()
    }


def _select_extremes[Row](rows: list[Row], get_value: Callable[[Row], float]) -> tuple[list[Row], list[Row]]:
    """`rows` are in descending order. Return the most positive ones, and the most negative ones."""
    return (
        [row for row in rows[:_EXTREME_ROW_COUNT] if get_value(row) > 0],
        [row for row in rows[::-1][:_EXTREME_ROW_COUNT] if get_value(row) < 0],
    )


def _select_evenly[Item](items: list[Item], count: int) -> list[Item]:
    """Include the first item and the last. `count` is at least 2."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def _build_row_sample(
    value: float, rows: Sequence[HeldOutRow], content: Mapping[str, Any] | None, media_directory: Path
) -> Sample:
    """A row without `content` is an episode, whose key is its seed."""
    text = f"{'+' if value > 0 else ''}{format_number(value)}"
    if content is None:
        returns = " and ".join(format_number(row.value) for row in rows)
        return Sample(text, f"Episode with seed {rows[0].key}: return {returns}", Markup())
    preview = format_preview(content["prompt"] or next(iter(content["completions"].values()), ""))
    return Sample(text, preview, _render_content(content, media_directory))


def _merge_final_completions(
    runs: Sequence[RunRecord], contents: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The last completion of a row is the trained model's."""
    completions, flags = {}, []
    for run, content in zip(runs, contents, strict=True):
        title, completion = list(content["completions"].items())[-1]
        completions[f"{run.letter}, {title}"] = completion
        flags.append(title in content["truncated"])
    return describe_content(contents[0]["prompt"], completions, contents[0]["tools"], flags)


def _build_rollout_sample(entry: Mapping[str, Any], run_directory: Path) -> Sample:
    scores = [
        f"{name} {format_number(value)}"
        for name, value in entry.items()
        if name.partition("/")[0] in ("reward", "rubric") and value is not None
    ]
    title = ", ".join([*scores, format_count(entry["length"], "token")])
    completions = {title: entry.get("messages") or entry["completion"]}
    content = describe_content(entry["prompt"], completions, truncated=[entry["finish_reason"] == "length"])
    reward = "unscored" if entry.get("reward") is None else format_number(entry["reward"])
    return Sample(reward, format_preview(entry["completion"]), _render_content(content, run_directory))


def _render_content(content: Mapping[str, Any], media_directory: Path) -> Markup:
    renderer = MessageRenderer(partial(_make_preview_url, media_directory))
    cards = [
        renderer.render_completion(completion, title, title in content["truncated"])
        for title, completion in content["completions"].items()
    ]
    prompt = renderer.render_prompt(content["prompt"], content["tools"])
    return prompt + build_element("div", *cards, class_="completions")


def _make_preview_url(directory: Path, part: media.ContentPart) -> str:
    """Return a thumbnail as a data URL, or "" if the file is gone or has other content by now."""
    if part["path"].startswith(_PREVIEW_URL_PREFIX):
        return part["path"]
    path = directory / part["path"]
    try:
        image = images.register_file(path)
        is_same = part.get(media.DIGEST_KEY, image.digest) == image.digest
        return images.make_data_url(image, _PREVIEW_SIDE, "JPEG") if is_same else ""
    except RowError, DataError, ImportError:
        return ""
