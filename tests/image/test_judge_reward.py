"""A vision-language judge as the reward of the `image` commands."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import preferent
from preferent.data import images
from preferent.errors import ConfigError, JudgeError, ModelError
from preferent.image.config import GenerationConfig
from preferent.workflows.image_judge import ImageJudgeReward
from tests import mock_server, tiny, tiny_vision
from tests.image.conftest import PROMPT_ROWS


def rate_brightness(request):
    """Scores 1 + 9 * brightness, and refuses a black image."""
    (url,) = [part["image_url"]["url"] for part in request["messages"][0]["content"] if "image_url" in part]
    brightness = np.mean(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) / 255
    if not brightness:
        return mock_server.make_completion("I cannot rate this.")
    return mock_server.make_log_prob_completion({"10": brightness, "1": 1 - brightness})


def test_server_judge_trains_like_same_function(run_image_job, server, tmp_path):
    server.handler = rate_brightness
    run_image_job("ddpo", out="judged", reward="judge:big", server=server.address, criterion="Is it bright?")
    run_image_job(
        "ddpo",
        out="expected",
        reward=lambda images, prompts: [1 + 9 * np.mean(image) / 255 for image in images],
    )
    judged, expected = (
        tiny.read_rows(tmp_path / name / "metrics.jsonl")[0] for name in ("judged", "expected")
    )
    assert judged["reward"] == pytest.approx(expected["reward"])
    assert judged["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    text = str(server.requests[0]["messages"])
    assert "Is it bright?" in text
    assert any(row["prompt"] in text for row in PROMPT_ROWS)


def test_unscored_image_gets_mean_of_its_prompt(server):
    server.handler = rate_brightness
    reward = ImageJudgeReward(
        "judge:big", GenerationConfig(model="unused", reward="judge:big", server=server.address)
    )
    pictures = [Image.new("RGB", (4, 4), (level,) * 3) for level in (51, 0, 153, 204)]
    known_digests = set(images._files_by_digest)
    assert reward(pictures, ["a", "a", "a", "b"]) == pytest.approx([2.8, 4.6, 6.4, 8.2])
    assert set(images._files_by_digest) == known_digests
    with pytest.raises(JudgeError, match="no score for 1 of 1 images"):
        reward(pictures[1:2], ["a"])


def test_local_judge_scores_samples_as_judge_command_does(get_pipeline_directory, tmp_path_factory, tmp_path):
    judge = tiny_vision.get_model(tmp_path_factory, "idefics3")
    options = {
        "model": get_pipeline_directory("epsilon"),
        "data": PROMPT_ROWS[:1],
        "sampling_steps": 2,
        "count": 2,
    }
    settings = {"processor_kwargs": ["do_image_splitting=false"]}
    samples = preferent.image.sample(reward=f"judge:{judge}", out=tmp_path / "samples", **options, **settings)
    preferent.judge(
        model=judge, data=samples, preset="images", pointwise=True, out=tmp_path / "scores.jsonl", **settings
    )
    (sampled,), (judged,) = tiny.read_rows(samples), tiny.read_rows(tmp_path / "scores.jsonl")
    best, worst = sorted(sampled["scores"], reverse=True)
    assert best > worst
    assert [judged["score_chosen"], judged["score_rejected"]] == pytest.approx([best, worst], abs=1e-4)
    assert (tmp_path / judged["chosen"][0]["content"][0]["path"]).is_file()


def test_text_judge_and_unused_option_are_rejected(run_image_job, model):
    with pytest.raises(ModelError, match="reads only text"):
        run_image_job("ddpo", reward=f"judge:{model}")
    with pytest.raises(ConfigError, match="--criterion has no effect"):
        run_image_job("ddpo", criterion="Is it bright?")
