"""Paired evaluation of two models on the same seeds: reward gain, pixel distance and diversity."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

from preferent.common import statistics
from preferent.common.arithmetic import ceil_div
from preferent.common.atomic_io import write_atomically
from preferent.data.media import make_image_completion
from preferent.distributed.context import DistributedContext
from preferent.image.data import ImageLabel, get_cluster_ids
from preferent.image.modeling.ddim_sampler import DDIMSampler
from preferent.image.rewards import CompositeImageReward
from preferent.objectives.preference import compute_win_score
from preferent.runs.held_out import HeldOutResults, HeldOutRow, describe_content, hash_content
from preferent.runs.summary import EvaluationResult, format_change, format_estimate

# No training step has this number, so evaluation never shares a seed with training.
EVALUATION_SEED_TAG = 2**31
_MIN_DIVERSITY_RATIO = 0.5
_GRID_COLUMNS, _MAX_GRID_IMAGES = 8, 32
_TILE_SIZE, _TILE_PADDING = 96, 2


def duplicate_prompts(prompts: Sequence[str], image_count: int) -> list[str]:
    """Cycle through `prompts` in adjacent pairs, for diversity. `image_count` is rounded up to even."""
    return [prompts[index // 2 % len(prompts)] for index in range(2 * ceil_div(image_count, 2))]


def sample_evaluation_images(
    sampler: DDIMSampler, prompts: Sequence[str], seed: int, distributed: DistributedContext
) -> np.ndarray:
    """Return uint8 images of shape (len(prompts), height, width, 3), on every rank."""
    seeds = [(seed, EVALUATION_SEED_TAG, index) for index in range(len(prompts))]
    return np.stack([image for image, _ in sampler.sample_images_across_ranks(prompts, seeds, distributed)])


def compare_images(
    images_before: np.ndarray,
    images_after: np.ndarray,
    prompts: Sequence[str],
    reward: CompositeImageReward | None,
) -> EvaluationResult:
    """`prompts` are from `duplicate_prompts`. Without `reward`, `better` only rules out mode collapse."""
    cluster_ids = get_cluster_ids(prompts)
    estimates: dict[str, tuple[float, float, float]] = {}
    better, reason, held_out = True, "", None
    if reward:
        scores_before = reward.compute_scores(images_before, prompts)
        scores_after = reward.compute_scores(images_after, prompts)
        for name in scores_after:
            estimates[f"{name}_before"] = statistics.estimate_bounded_mean(scores_before[name], cluster_ids)
            estimates[name] = statistics.estimate_bounded_mean(scores_after[name], cluster_ids)
        total_before, total_after = scores_before["reward"], scores_after["reward"]
        estimates["reward_gain"] = gain = statistics.estimate_mean_gain(
            total_after, total_before, cluster_ids
        )
        better = gain.low > 0
        reason = (
            f"the reward went {format_change(total_before.mean(), total_after.mean())}, "
            f"a gain of {format_estimate(*gain)}."
        )
        rows = [
            HeldOutRow(
                hash_content(prompt), cluster, after, after - before, content=describe_content(prompt, {})
            )
            for prompt, cluster, before, after in zip(
                prompts, cluster_ids, total_before.tolist(), total_after.tolist(), strict=True
            )
        ]
        held_out = HeldOutResults("reward", "reward gain", rows)

    diversity_before = _compute_pixel_distance(images_before[::2], images_before[1::2])
    diversity_after = _compute_pixel_distance(images_after[::2], images_after[1::2])
    for name, distances, clusters in (
        ("distance", _compute_pixel_distance(images_before, images_after), cluster_ids),
        ("diversity_before", diversity_before, cluster_ids[::2]),
        ("diversity", diversity_after, cluster_ids[::2]),
    ):
        estimates[name] = statistics.estimate_mean(distances, clusters, bounds=statistics.UNIT_INTERVAL)
    diversity_ratio = diversity_after.mean() / max(diversity_before.mean(), 1e-9)
    if diversity_ratio < _MIN_DIVERSITY_RATIO:
        caveat = f"the images may have collapsed, to {diversity_ratio:.0%} of their diversity"
        better, reason = False, f"{caveat}; {reason or 'inspect them.'}"
    result = EvaluationResult(better, reason, estimates, held_out=held_out)
    return result.require_sample_size(len(set(cluster_ids)), "held-out prompt") if reward else result


def record_label_results(labels: Sequence[ImageLabel], margins: np.ndarray) -> HeldOutResults:
    """`margins` is (len(labels),): the chosen image's lead in each pair, or each rated image's score."""
    is_pairwise, rows = len(labels[0].image_paths) == 2, []
    clusters = get_cluster_ids([label.prompt for label in labels])
    values = compute_win_score(margins) if is_pairwise else margins
    for label, cluster, value, margin in zip(
        labels, clusters, values.tolist(), margins.tolist(), strict=True
    ):
        digests = [sha256(path.read_bytes()).hexdigest()[:16] for path in label.image_paths]
        titles = ["chosen", "rejected"] if is_pairwise else ["good" if label.preference > 0.5 else "bad"]
        images = [make_image_completion(path.resolve()) for path in label.image_paths]
        row = HeldOutRow(
            key=hash_content(label.prompt, sorted(digests)),
            cluster=cluster,
            value=value,
            gain=margin if label.preference > 0.5 else -margin,
            label=digests[0] if is_pairwise else titles[0],
            content=describe_content(label.prompt, dict(zip(titles, images, strict=True))),
        )
        rows.append(row)
    return HeldOutResults("accuracy" if is_pairwise else "auc", "margin for the label", rows)


def write_image_grid(images: np.ndarray, path: Path) -> None:
    images, cell_size = images[:_MAX_GRID_IMAGES], _TILE_SIZE + _TILE_PADDING
    grid = Image.new("RGBA", (_GRID_COLUMNS * cell_size, ceil_div(len(images), _GRID_COLUMNS) * cell_size))
    for index, image in enumerate(images):
        resampling = Image.Resampling.NEAREST if len(image) < _TILE_SIZE else Image.Resampling.LANCZOS
        tile = Image.fromarray(image).resize((_TILE_SIZE, _TILE_SIZE), resampling)
        row, column = divmod(index, _GRID_COLUMNS)
        grid.paste(tile, (column * cell_size, row * cell_size))
    with write_atomically(path) as temporary_path:
        grid.save(temporary_path)


def _compute_pixel_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean absolute difference of each pair of uint8 images, scaled to [0, 1]."""
    return abs(first.astype(np.int16) - second).mean((1, 2, 3)) / 255
