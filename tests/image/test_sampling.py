import numpy as np
import pytest

from preferent import image
from preferent.annotation.collection import wait_for_labels
from preferent.annotation.question_builder import QuestionBuilder
from preferent.data.label_store.store import LabelStore
from preferent.data.reader import read_dataset
from preferent.errors import RunDirectoryError
from preferent.image.data import ImageDataset
from tests.image.conftest import PROMPT_ROWS, score_brightness
from tests.scripted_annotator import run_scripted_annotator
from tests.tiny import read_rows


def test_samples_round_trip_through_label_store(get_pipeline_directory, tmp_path):
    options = {
        "model": get_pipeline_directory("epsilon"),
        "data": PROMPT_ROWS[:3],
        "count": 2,
        "sampling_steps": 2,
    }
    samples, store_path = (
        read_dataset(image.sample(**options, out=tmp_path / "samples")),
        tmp_path / "samples.labels",
    )
    with LabelStore(store_path) as store:
        store.add_questions(QuestionBuilder(samples, tmp_path, "pairs", ()).build_questions(samples))
        with run_scripted_annotator(store_path, lambda completion: "-1.png" in completion):
            wait_for_labels(store, "http://127.0.0.1/")
    dataset = ImageDataset(store_path)
    chosen_filenames = [
        dataset.get_image_path(example.completions[example.comparisons[0].chosen]).name
        for example in dataset.examples
    ]
    assert sorted(chosen_filenames) == ["0000-1.png", "0001-1.png", "0002-1.png"]
    with pytest.raises(RunDirectoryError, match="not empty"):
        image.sample(**options, out=tmp_path / "samples")


def test_best_of_n_keeps_highest_scoring_sample(get_pipeline_directory, tmp_path):
    options = {
        "model": get_pipeline_directory("pixels"),
        "count": 5,
        "sampling_steps": 2,
        "reward": score_brightness,
    }
    samples_path = image.sample(**options, out=tmp_path / "all", images_at_once=2)
    (group,) = read_rows(samples_path)
    (best,) = read_rows(image.sample(**options, out=tmp_path / "best", best=True))
    assert best["reward"] == pytest.approx(max(group["scores"]), abs=1e-3)
    assert best["completion"] == group["responses"][np.argmax(group["scores"])]
    ImageDataset(samples_path).validate_and_fingerprint("comparisons", command="image dpo")
