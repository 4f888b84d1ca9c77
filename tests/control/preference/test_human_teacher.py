import re
import threading
from uuid import uuid4

import numpy as np
import pytest
from PIL import Image, ImageSequence
from safetensors.numpy import load_file

from preferent.control.preference import preference_ppo
from preferent.control.preference.human_teacher import HumanTeacher
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.store import LabelStore
from tests.control.toy_envs import TARGET_ENV

POLL_INTERVAL_SECONDS = 0.01
MILLISECONDS_PER_STEP = 500


def decode_total_error(video_path):
    """Return the negated true return of a clip of TargetEnv, from the brightness of its frames."""
    with Image.open(video_path) as video:
        frames = [
            (frame.convert("L").getpixel((0, 0)), frame.info["duration"] // MILLISECONDS_PER_STEP)
            for frame in ImageSequence.Iterator(video)
        ]
    initial_brightness, _ = frames[0]
    return (sum(brightness * step_count for brightness, step_count in frames) - initial_brightness) / 25


@pytest.fixture
def scripted_annotator(tmp_path):
    """Labels the run's questions from their videos alone, in a thread."""
    pytest.importorskip("uvicorn")
    stop_event = threading.Event()

    def label_questions():
        while not (tmp_path / "run/clips").exists() and not stop_event.wait(POLL_INTERVAL_SECONDS):
            pass
        with LabelStore(tmp_path / "run/clips.labels") as store:
            session = AnnotatorSession(store, "scripted")
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                for question_id in [pending.question_id for pending in session.list_pending_questions(9)]:
                    completions = store.get_question(question_id).completions
                    paths = [
                        store.directory / completion[0]["content"][0]["path"] for completion in completions
                    ]
                    errors = [
                        decode_total_error(paths[index]) for index in session.get_display_order(question_id)
                    ]
                    session.submit_vote(
                        uuid4().hex, question_id, [int(error == min(errors)) for error in errors]
                    )

    thread = threading.Thread(target=label_questions)
    thread.start()
    yield
    stop_event.set()
    thread.join()


@pytest.mark.usefixtures("scripted_annotator")
def test_videos_match_training_segments_across_crash(train_agent, monkeypatch, capsys):
    options = {"teacher": "human", "labels": 12, "clip_length": 4, "max_steps": 2000, "rollout_steps": 20}
    server_options = {"guidelines": "Prefer the darker clip.", "host": "localhost"}
    query_preference = HumanTeacher.query_preference

    def crash_on_eighth_query(teacher, query_index, *args):
        if query_index == 7:
            raise RuntimeError("simulated crash")
        return query_preference(teacher, query_index, *args)

    monkeypatch.setattr(preference_ppo, "POLL_INTERVAL_SECONDS", POLL_INTERVAL_SECONDS)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(HumanTeacher, "query_preference", crash_on_eighth_query)
        train_agent("prefs", TARGET_ENV, **options)
    summary = train_agent("prefs", TARGET_ENV, **options, **server_options)
    log = capsys.readouterr().err
    assert "Compare clips at http://127.0.0.1:" in log and "Compare clips at http://localhost:" in log
    assert re.search(r"Waiting for labels at \S+ \(\d+ of 12 done", log)
    with LabelStore(summary.directory / "clips.labels") as store:
        assert store.get_settings().guidelines == server_options["guidelines"]
    assert summary["labels"]["answered"] == 12
    checkpoint = load_file(summary.directory / "checkpoint.safetensors")
    displayed_errors = np.array(
        [
            [decode_total_error(summary.directory / f"clips/{index}{side}.gif") for side in "ab"]
            for index in range(12)
        ]
    )
    assert displayed_errors == pytest.approx(-checkpoint["pairs/rewards"].sum(-1), abs=0.1)
    assert np.array_equal(checkpoint["fitted"], (1 + np.sign(np.diff(displayed_errors)).ravel()) / 2)
