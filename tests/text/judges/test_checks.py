"""Training stops on a judge that is no better than chance."""

import pytest

from preferent.errors import JudgeError
from tests import tiny
from tests.mock_server import extract_completions, make_judge_handler, make_log_prob_completion
from tests.text.judges.conftest import make_pairs

ONLINE_OPTIONS = {
    "reward": "judge:big",
    "max_steps": 1,
    "max_new_tokens": 6,
    "batch_size": 2,
    "group_size": 2,
}
respond_by_letters = make_judge_handler(lambda text: tiny.score_lowercase_fraction([text])[0])
respond_by_other_characters = make_judge_handler(lambda text: 1 - tiny.score_lowercase_fraction([text])[0])


def respond_with_first_position(request):
    return make_log_prob_completion({"1": 0.9, "2": 0.1})


def respond_with_contradicting_scores(request):
    return (respond_by_letters if len(extract_completions(request)) == 2 else respond_by_other_characters)(
        request
    )


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (respond_with_first_position, "the same position wins"),
        (respond_with_contradicting_scores, "its own pairwise"),
    ],
)
def test_untrusted_reward_judge_stops_online_training(train, server, tmp_path, respond, message):
    server.handler = respond
    with pytest.raises(JudgeError, match=rf"(?s){message}.*--allow-untrusted-judge"):
        train("grpo", server=server.address, **ONLINE_OPTIONS)
    assert not list(tmp_path.rglob("*.safetensors"))
    run_directory = train("grpo", server=server.address, allow_untrusted_judge=True, **ONLINE_OPTIONS)
    assert tiny.read_summary(run_directory)["steps"] == 1


def test_trusted_reward_judge_trains_on_few_prompts_with_template_column(train, server):
    server.handler = respond_by_letters
    data = [{"prompt": word, "answer": f"gold-{word}"} for word in tiny.WORDS[:2]]
    template = "Reference: {answer}\n\nResponse: {response}"
    run_directory = train("grpo", server=server.address, data=data, template=template, **ONLINE_OPTIONS)
    assert tiny.read_summary(run_directory)["steps"] == 1
    assert server.requests[-1]["messages"][0]["content"].startswith("Reference: gold-")


@pytest.mark.parametrize("command", ["dpo", "reward"])
def test_untrusted_labels_stop_offline_training(train, run_judge, server, command):
    respond = server.handler
    server.handler = lambda request: make_log_prob_completion(
        {"1": 0.9, "2": 0.1} if "no" in extract_completions(request)[0] else {"1": 1.0}
    )
    labels_path = run_judge(make_pairs(12)).directory
    with pytest.raises(JudgeError, match=r"(?s)out\.jsonl\.trust\.json.*--allow-untrusted-judge"):
        train(command, data=labels_path, max_steps=1)
    train(command, data=labels_path, max_steps=1, allow_untrusted_judge=True)
    server.handler = respond
    train(command, "trusted-run", data=run_judge(make_pairs(12), "trusted.jsonl").directory, max_steps=1)


def test_untrusted_scores_do_not_block_human_labels(train, run_judge, server):
    server.handler = respond_with_first_position
    report = run_judge(tiny.make_pairs(12), pointwise=True)
    assert report["trusted"] is False
    assert tiny.read_summary(train("dpo", data=report.directory, max_steps=1))["steps"] == 1
