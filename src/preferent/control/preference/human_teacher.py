"""Human annotators as the teacher: each pair is rendered, added to a label store, and served in a browser."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from math import inf
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from preferent.annotation.collection import log_waiting, require_server, serve_questions
from preferent.annotation.guidelines import read_guidelines
from preferent.common.atomic_io import write_atomically
from preferent.control.config import PrefsConfig
from preferent.control.envs.env_factory import EnvFactory
from preferent.control.envs.spaces import ActionSpec
from preferent.control.envs.video import MIN_CLIP_SECONDS, PREVIEW_SIZE, VideoRecorder
from preferent.control.preference.segment_buffer import SegmentBatch
from preferent.control.preference.teachers import Teacher
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore, Progress
from preferent.data.media import make_clip_completion

_KEY_PREFIX = "pair/"
_LOG_INTERVAL_SECONDS = 20


class HumanTeacher(Teacher):
    """A pair's arrays are written before its question is added, so every label has them after a crash."""

    def __init__(
        self,
        store: LabelStore,
        recorder: VideoRecorder,
        action_spec: ActionSpec,
        log_progress: Callable[[Progress], None],
    ) -> None:
        self._store, self._recorder, self._action_spec = store, recorder, action_spec
        self._log_progress, self._last_log_time = log_progress, -inf
        self._logged_progress: Progress | None = None
        self._clip_directory = store.directory / "clips"
        self._clip_directory.mkdir(exist_ok=True)
        store.configure(headings={"": "Which clip is closer to what you want?"})

    def query_preference(
        self, query_index: int, pair: SegmentBatch, recent_segments: SegmentBatch, rng: np.random.Generator
    ) -> float:
        video_paths = [self._clip_directory / f"{query_index}{side}.gif" for side in "ab"]
        for index, path in enumerate(video_paths):
            self._record_segment(pair[index], path)
        with write_atomically(self._get_pair_path(query_index)) as temporary_path:
            save_file(pair.to_dict(), temporary_path)
        completions = [make_clip_completion(path) for path in video_paths]
        self._store.add_questions([Question(f"{_KEY_PREFIX}{query_index}", "", completions)])
        return np.nan

    def poll_preferences(self, preferences: np.ndarray) -> int:
        pending_count = self._store.get_progress(_KEY_PREFIX).pending_count
        preferences[:] = np.nan  # A vote may have been undone.
        for label in self._store.iterate_labels(_KEY_PREFIX):
            preferences[int(label.key.removeprefix(_KEY_PREFIX))] = label.compute_preference()
        return pending_count

    def report_waiting(self) -> None:
        progress, now = self._store.get_progress(_KEY_PREFIX), time.monotonic()
        if progress != self._logged_progress and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._logged_progress, self._last_log_time = progress, now
            self._log_progress(progress)

    def recover_queries(self, start_index: int) -> Iterator[SegmentBatch]:
        for query_index in range(start_index, self._store.get_progress(_KEY_PREFIX).question_count):
            yield SegmentBatch.from_dict(load_file(self._get_pair_path(query_index)))

    def _get_pair_path(self, query_index: int) -> Path:
        return self._clip_directory / f"{query_index}.safetensors"

    def _record_segment(self, segment: SegmentBatch, path: Path) -> None:
        actions, length = iter(self._action_spec.to_env(segment.episode_actions)), len(segment.step_mask)
        frames = self._recorder.render_episode(
            int(segment.seeds), lambda _: next(actions), int(segment.start_steps), length
        )
        self._recorder.write_video(frames, path, min_steps=length)


@contextmanager
def serve_human_teacher(
    run_path: Path, env_factory: EnvFactory, segment_length: int, config: PrefsConfig
) -> Iterator[HumanTeacher]:
    """Serve the annotation page for the label store in `run_path` during the block."""
    require_server()
    guidelines = read_guidelines(config.guidelines)
    with (
        closing(VideoRecorder(env_factory, PREVIEW_SIZE, segment_length / MIN_CLIP_SECONDS)) as recorder,
        LabelStore(run_path / "clips.labels") as store,
    ):
        store.configure(guidelines=guidelines)
        with serve_questions(
            store,
            config.port or None,
            action="Compare clips",
            note="Training continues while you label, and pauses when too many pairs are pending.",
            host=config.host,
            expected_count=config.labels,
            end_message="The run has ended",
        ) as url:
            log_progress = partial(log_waiting, expected_count=config.labels, url=url)
            yield HumanTeacher(store, recorder, env_factory.action_spec, log_progress)
