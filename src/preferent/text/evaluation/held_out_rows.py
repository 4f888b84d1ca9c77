"""Records each text method's result on each held-out row, for the report.

Keys depend only on a row's content, so that runs on reordered or extended files can be paired.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from preferent.data.dataset import ExampleDataset
from preferent.data.records import Example, Text, serialize_text
from preferent.objectives.preference import compute_win_score
from preferent.rewards.completion_group import CompletionGroup
from preferent.runs.held_out import HeldOutResults, HeldOutRow, PairedMetric, describe_content, hash_content
from preferent.runs.summary import format_number
from preferent.text.data.splits import DatasetSplits
from preferent.text.data.tokenized_dataset import TokenizedExample, select_best_completion
from preferent.text.evaluation.degeneration import LogProbs
from preferent.text.rollout.trajectory import RolloutGroup


def record_pair_results(
    dataset: DatasetSplits, rows: list[TokenizedExample], scores: np.ndarray
) -> HeldOutResults:
    """`scores` is (num_completions,), in the order of `rows`. Tied pairs are omitted."""
    results, offset = [], 0
    for row, example, cluster in _iterate_examples(dataset, rows):
        for chosen, rejected, preference in row.comparisons:
            if preference > 0.5:
                margin = float(scores[offset + chosen] - scores[offset + rejected])
                pair = {"chosen": example.completions[chosen], "rejected": example.completions[rejected]}
                flags = [example.is_truncated(chosen), example.is_truncated(rejected)]
                result = HeldOutRow(
                    key=_hash_row(example, list(pair.values())),
                    cluster=cluster,
                    value=float(compute_win_score(margin)),
                    gain=margin,
                    label=_hash_row(example, [pair["chosen"]]),
                    content=describe_content(example.prompt, pair, example.tools, flags),
                )
                results.append(result)
        offset += len(example.completions)
    return _build_results("accuracy", "margin of the chosen completion", results, dataset.eval_data)


def record_rating_results(
    dataset: DatasetSplits, rows: list[TokenizedExample], scores: np.ndarray
) -> HeldOutResults:
    """`scores` is (num_rows,)."""
    results = []
    for (row, example, cluster), score in zip(_iterate_examples(dataset, rows), scores.tolist(), strict=True):
        label, gain = ("good", score) if row.is_desirable else ("bad", -score)
        content = describe_content(
            example.prompt, {label: example.completions[0]}, example.tools, example.truncated
        )
        results.append(
            HeldOutRow(_hash_row(example, example.completions), cluster, score, gain, label, content=content)
        )
    return _build_results("auc", "log-probability change toward the label", results, dataset.eval_data)


def record_loss_results(
    dataset: DatasetSplits, rows: list[TokenizedExample], log_probs: LogProbs
) -> HeldOutResults:
    """Each row has one demonstration, and so one entry in `log_probs`."""
    results = []
    for index, (_, example, cluster) in enumerate(_iterate_examples(dataset, rows)):
        best = select_best_completion(example)
        assert isinstance(best, Example)
        before, after, token_count = (float(values[index]) for values in log_probs[:3])
        result = HeldOutRow(
            key=_hash_row(example, example.completions),
            cluster=cluster,
            value=-after / token_count,
            gain=(after - before) / token_count,
            label=_hash_row(best, best.completions),
            weight=token_count,
            content=describe_content(
                best.prompt, {"demonstration": best.completions[0]}, best.tools, best.truncated
            ),
        )
        results.append(result)
    return _build_results("loss", "decrease in loss per token", results, dataset.eval_data)


def record_reward_results(
    dataset: DatasetSplits,
    groups_before: Sequence[RolloutGroup],
    groups_after: Sequence[RolloutGroup],
    metric: Literal["reward", "teacher_kl"] = "reward",
) -> HeldOutResults:
    """Each prompt gets its mean `metric`, and shows the sample whose gain is closest to the mean gain."""
    sign, title, gain_name = (
        (1, "reward", "reward gain") if metric == "reward" else (-1, "KL", "decrease in KL from the teacher")
    )
    results = []
    for cluster, before, after in zip(dataset.held_out_prompt_keys, groups_before, groups_after, strict=True):
        gains = sign * (after.scores[metric] - before.scores[metric])  # (group_size,), NaN if unscored
        if np.isnan(gains).all():
            continue
        example, mean_gain = after.example, float(np.nanmean(gains))
        index = int(np.nanargmin(np.abs(gains - mean_gain)))
        completions = {
            f"{name}: {title} {format_number(group.scores[metric][index])}": group.trajectories[
                index
            ].messages
            for name, group in (("before", before), ("after", after))
        }
        prompt = after.completion_group.get_prompts()[index]
        flags = [group.trajectories[index].truncated for group in (before, after)]
        result = HeldOutRow(
            key=_hash_row(example),
            cluster=str(cluster),
            value=float(np.nanmean(after.scores[metric])),
            gain=mean_gain,
            label=hash_content(example.extra_columns),  # A reward function may read any column.
            content=describe_content(prompt, completions, example.tools, flags),
        )
        results.append(result)
    return _build_results(metric, gain_name, results, dataset.eval_data)


def record_win_results(
    data: ExampleDataset,
    pairs: Sequence[CompletionGroup],
    win_probabilities: np.ndarray,
    clusters: np.ndarray,
) -> HeldOutResults:
    """Each pair holds the model's completion and then the baseline's. Both arrays are (len(pairs),)."""
    results = []
    for pair, probability, cluster in zip(pairs, win_probabilities.tolist(), clusters, strict=True):
        if not np.isnan(probability):
            example = pair.select([1, 0]).to_example()
            completions = dict(zip(("baseline", "model"), example.completions, strict=True))
            result = HeldOutRow(
                key=_hash_row(pair.example),
                cluster=str(cluster),
                value=float(compute_win_score(probability - 0.5)),
                gain=probability - 0.5,
                label=hash_content(example.extra_columns),
                content=describe_content(example.prompt, completions, example.tools, example.truncated),
            )
            results.append(result)
    return _build_results("win_rate", "win probability above 0.5", results, data)


def _iterate_examples(
    dataset: DatasetSplits, rows: list[TokenizedExample]
) -> Iterator[tuple[TokenizedExample, Example, str]]:
    """Yield each held-out row with its example and its cluster."""
    for row, cluster in zip(rows, dataset.held_out_prompt_keys, strict=True):
        yield row, dataset.get_held_out_example(row), str(cluster)


def _hash_row(example: Example, completions: Sequence[Text] = ()) -> str:
    texts = sorted(serialize_text(completion, "assistant") for completion in completions)
    return hash_content(serialize_text(example.prompt, "user") + example.task_key, example.tools, texts)


def _build_results(
    metric: PairedMetric, gain_name: str, rows: list[HeldOutRow], data: ExampleDataset
) -> HeldOutResults:
    return HeldOutResults(metric, gain_name, rows, media_directory=str(data.media_directory.resolve()))
