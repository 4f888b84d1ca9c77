"""Human labels for the strength model: each pair of clips is rendered, and compared on every attribute.

Pairs have shape (pair_count, 2), and contain the start rows of windows.
"""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from preferent.annotation.collection import require_server, serve_questions, wait_for_labels
from preferent.behavior.data.trajectory_dataset import TrajectoryDataset
from preferent.behavior.strength_learning.model import StrengthModelConfig
from preferent.control.envs.env_factory import EnvFactory
from preferent.control.envs.video import MIN_CLIP_SECONDS, PREVIEW_SIZE, VideoRecorder
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore
from preferent.data.media import make_clip_completion
from preferent.errors import DataError

_REPLAY_TOLERANCE = 1e-2


def collect_human_preferences(
    run_directory: Path,
    dataset: TrajectoryDataset,
    env_factory: EnvFactory,
    pairs: np.ndarray,
    config: StrengthModelConfig,
    port: int,
) -> np.ndarray:
    """Serve the labeling page until every comparison is labeled or skipped.

    Return the probability that the first clip is stronger, (pair_count, attribute_count), with NaN for skips.
    """
    require_server()
    preferences = np.full((len(pairs), len(config.attributes)), np.nan, np.float32)
    with (
        closing(VideoRecorder(env_factory, PREVIEW_SIZE, config.window / MIN_CLIP_SECONDS)) as recorder,
        LabelStore(run_directory / "clips.labels") as store,
    ):
        progress = store.get_progress()
        if progress.pending_count or progress.question_count < preferences.size:
            with serve_questions(
                store, port or None, action="Compare clips", expected_count=preferences.size
            ) as url:
                _add_questions(store, recorder, dataset, pairs, config)
                wait_for_labels(store, url)
        for label in store.iterate_labels():
            attribute_index = config.attributes.index(label.question.attribute)
            preferences[int(label.key), attribute_index] = label.compute_preference()
    return preferences


def _add_questions(
    store: LabelStore,
    recorder: VideoRecorder,
    dataset: TrajectoryDataset,
    pairs: np.ndarray,
    config: StrengthModelConfig,
) -> None:
    """Add one pair at a time, so that labeling can start while the other clips are rendered."""
    store.configure(
        headings={name: f"Which clip shows more {name.replace('_', ' ')}?" for name in config.attributes}
    )
    clip_directory = store.directory / "clips"
    clip_directory.mkdir(exist_ok=True)
    for pair_index, starts in enumerate(pairs.tolist()):
        paths = [clip_directory / f"{start}.gif" for start in starts]
        for start, path in zip(starts, paths, strict=True):
            if not path.exists():
                recorder.write_video(_render_clip(recorder, dataset, start, config.window), path)
        store.add_questions(
            Question(str(pair_index), "", [make_clip_completion(path) for path in paths], name)
            for name in config.attributes
        )


def _render_clip(
    recorder: VideoRecorder, dataset: TrajectoryDataset, start: int, window: int
) -> Iterable[Image.Image]:
    """Render from the observations if they determine the state, and else replay the episode from its seed."""
    if frames := recorder.render_observations(dataset.observations[start : start + window]):
        return frames
    episode_index = dataset.get_episode_index(start)
    episode_start, seed = int(dataset.episode_offsets[episode_index]), dataset.episode_seeds[episode_index]
    error = DataError(
        f"Episode {episode_index} of {dataset.name} cannot be rendered: its seed and actions do not "
        "reproduce its observations. Record the data with seeds, in this environment."
    )
    if seed is None:
        raise error
    rows = iter(range(episode_start, start + window))

    def replay_action(observation: object) -> object:
        row = next(rows)
        actual = dataset.observation_spec.flatten_batch([observation])
        if not np.allclose(actual, dataset.observations[row], rtol=_REPLAY_TOLERANCE, atol=_REPLAY_TOLERANCE):
            raise error
        return dataset.action_spec.to_env(dataset.actions[row : row + 1])[0]

    return recorder.render_episode(seed, replay_action, start - episode_start, length=window - 1)
