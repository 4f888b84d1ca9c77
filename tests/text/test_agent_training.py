"""Online methods with tools. A tiny random model samples every token, and the tests decide what is a call."""

import itertools
import random
import threading
import time
import zlib

import numpy as np
import pytest
import torch
import transformers

import preferent
from preferent.data.records import Example
from preferent.distributed.runtime import Runtime
from preferent.errors import EnvError, Interrupted, RunDirectoryError
from preferent.text.config import SampleConfig
from preferent.text.data.completion_parser import CompletionParser
from preferent.text.data.tokenized_dataset import TokenizedDataset
from preferent.text.evaluation.agent_metrics import compute_pass_at_k
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine
from preferent.text.rollout import episode_runner
from preferent.text.rollout.collector import RolloutCollector
from preferent.text.rollout.toolset import Toolset
from tests import launched, tiny
from tests.mock_server import make_judge_handler
from tests.scripted_episodes import (
    TOOL_TEMPLATE_NAMES,
    USES_ALL_TEMPLATES,
    Counter,
    format_call,
    list_results,
    save_qwen_model,
    script_policies,
)
from tests.text.chat_templates import make_call, make_renderer, make_tokenizer

STOP_IDS = list(range(10, 130))
VOCAB_SIZE = 400  # Above that of each template's tokenizer
ROWS = [{"prompt": "Go.", "target": target} for target in range(1, 9)]


def increment(amount: int) -> int:
    """Add one.

    Args:
        amount: A number.
    """
    return amount + 1


class RandomCounter(Counter):
    def reset(self, **_):
        return super().reset(random.randint(1, 3))

    def get_reward(self):
        return self.value / self.target


def save_model(directory, tokenizer):
    return tiny.save_model(
        directory,
        tokenizer=tokenizer,
        vocab_size=VOCAB_SIZE,
        eos_token_id=STOP_IDS,
        max_position_embeddings=4096,
    )


@pytest.fixture
def _parse_most_turns_as_calls(monkeypatch):
    parse = CompletionParser.parse

    def parse_as_call(parser, prompt_ids, completion_ids, truncated, stop):
        parsed = parse(parser, prompt_ids, completion_ids, truncated, stop)
        if amount := zlib.crc32(np.asarray(completion_ids).tobytes(), 1) % 8:
            parsed.message["tool_calls"] = [make_call("increment", {"amount": amount})]
        return parsed

    monkeypatch.setattr(CompletionParser, "parse", parse_as_call)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("agent"), make_tokenizer("qwen2_5"))


@pytest.fixture(scope="module")
def engine(model_directory):
    return load_engine(ModelSource(model_directory), Runtime("fp32"))


@pytest.fixture(scope="module")
def plain_model(model_directory):
    return transformers.AutoModelForCausalLM.from_pretrained(model_directory)


def collect_groups(engine, renderer, **options):
    config = SampleConfig(model="", data="", out="", max_new_tokens=30, max_turns=4, **options)
    toolset = Toolset(config)
    schemas = [tool.schema for tool in toolset.get_tools(Example("")).values()]
    examples = [Example([tiny.make_user_message(word)], tools=schemas) for word in tiny.WORDS[:1]]
    rows = TokenizedDataset(examples, renderer, None, prompts_only=True).get_rows([0])
    return RolloutCollector(config, renderer, 4096, Runtime("fp32"), toolset=toolset)(
        engine, examples, rows, 3, [0]
    )


@pytest.mark.usefixtures("_parse_most_turns_as_calls")
@pytest.mark.parametrize("name", TOOL_TEMPLATE_NAMES)
@torch.no_grad()
def test_sampler_and_trainer_log_probs_agree_over_episodes(name, engine, plain_model):
    options = {"environment": RandomCounter} if len(name) % 2 else {"tools": increment}
    groups = collect_groups(engine, make_renderer(name, chat_template="tools"), **options)
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    sequences = [sequence for group in groups for sequence in group.build_tree()]
    expected = np.concatenate([trajectory.sampler_log_probs for trajectory in trajectories])
    np.testing.assert_allclose(engine.compute_token_log_probs(sequences), expected, atol=1e-4)

    index = np.argmax([trajectory.episode.turn_count for trajectory in trajectories])
    assert trajectories[index].episode.turn_count >= 3
    ids, loss_mask = torch.tensor(sequences[index].ids).long(), sequences[index].scored
    log_probs = plain_model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    np.testing.assert_allclose(log_probs[loss_mask[1:]], trajectories[index].sampler_log_probs, atol=1e-4)


@pytest.mark.usefixtures("_parse_most_turns_as_calls")
def test_episodes_do_not_depend_on_tool_timing(engine, monkeypatch):
    def increment(amount: int) -> int:
        """Add one.

        Args:
            amount: A number.
        """
        time.sleep(get_delay(amount))
        return amount + 1

    monkeypatch.setattr(episode_runner, "_WAIT_BUDGET_SECONDS", 0)
    renderer, results = make_renderer("qwen2_5"), []
    for get_delay in (lambda amount: 0.01 * amount, lambda amount: 0.05 / amount):  # noqa: B007
        groups = collect_groups(engine, renderer, tools=increment)
        results.append(
            [trajectory.token_ids.tolist() for group in groups for trajectory in group.trajectories]
        )
    assert results[0] == results[1]


@pytest.mark.usefixtures("_parse_most_turns_as_calls")
@pytest.mark.parametrize(
    ("method", "name"),
    [("grpo", name) for name in (TOOL_TEMPLATE_NAMES if USES_ALL_TEMPLATES else ["gemma4"])]
    + [("ppo", "mistral_large_4"), ("reinforce", "smollm2")],
)
def test_stopped_run_resumes_to_the_same_weights(method, name, train, stop_after, tmp_path):
    options = {"model": save_model(tmp_path / "model", make_tokenizer(name)), "chat_template": "tools"}
    options |= {"data": ROWS, "environment": RandomCounter, "max_turns": 3, "max_new_tokens": 30}
    options |= {"max_steps": 3, "batch_size": 1, "group_size": 3}
    unbroken = train(method, "unbroken", **options)
    stop_after(1)
    with pytest.raises(Interrupted):
        train(method, **options)
    with pytest.raises(RunDirectoryError, match="--tools has other content"):
        train(method, **options | {"environment": None, "tools": increment, "reward": lambda completions: []})
    tiny.assert_same_run(unbroken, train(method, **options, tool_timeout=60))
    assert max(tiny.read_metric(unbroken, "grad_norm")) > 0
    assert min(tiny.read_metric(unbroken, "turns")) > 1


@pytest.mark.usefixtures("_parse_most_turns_as_calls")
def test_run_that_stops_on_a_broken_tool_resumes_after_the_fix(train, model_directory):
    divisors = [0]

    def increment(amount: int) -> float:
        """Divide.

        Args:
            amount: A number.
        """
        return amount / divisors[0]

    options = {"model": model_directory, "data": ROWS, "tools": increment, "max_steps": 2, "batch_size": 1}
    options |= {"reward": lambda completions: list(map(len, completions)), "group_size": 2, "max_turns": 2}
    with pytest.raises(EnvError, match="ZeroDivisionError"):
        train("grpo", **options)
    divisors[0] = 1
    assert tiny.read_metric(train("grpo", **options), "tool_errors")[-1] == 0


def test_pass_at_k_is_the_fraction_of_subsets_with_a_success():
    successes = np.random.default_rng(0).choice([0, 0, 1, np.nan], (30, 5))
    for k in range(1, 6):
        subsets = [list(itertools.combinations(row[~np.isnan(row)], k)) for row in successes]
        expected = [np.mean(list(map(any, items))) if items else np.nan for items in subsets]
        np.testing.assert_allclose(compute_pass_at_k(successes, k), expected)


def count_to_target(context, _):
    target = int(context.partition("Count to ")[2].partition(".")[0])
    return "I have counted to it." if list_results(context) else format_call("increment", amount=target)


def count_in_first_member(context, member_index):
    return count_to_target(context, 0) if member_index == 0 or list_results(context) else format_call("other")


def assert_agent_metrics(summary, suffix):
    metrics = summary["eval"]
    expected = {"success_rate": (0.25, 1), "pass@2": (0.5, 1), "pass@4": (1, 1), "turns": (2, 2)}
    expected |= {"tool_errors": (0.75, 0), "tool_errors/unknown_tool": (0.75, 0)}
    for name, values in expected.items():
        assert (metrics[name + suffix], metrics[name]) == pytest.approx(values)
        low, high = metrics[f"{name}_interval"]
        assert low <= metrics[name] <= high
    assert metrics["success_rate_interval"][0] < 0.8
    assert "tool_errors/timeout" not in metrics
    assert metrics["degenerate_rate"] == 0
    assert "from 25.0% to 100.0%" in summary["verdict"]
    episode = summary["examples"][0]["after_episode"]
    assert [message["role"] for message in episode["messages"]] == ["assistant", "tool", "assistant"]
    assert "Count to" in episode["prompt"][0]["content"]
    assert episode["reward"] == 1
    assert "increment({" in summary["examples"][0]["after"]


@pytest.fixture(scope="module")
def qwen_model(tmp_path_factory):
    return save_qwen_model(tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("judge", [None, lambda environments: [item.value for item in environments]])
def test_eval_compares_agents(qwen_model, tmp_path, monkeypatch, judge):
    script_policies(monkeypatch, count_to_target, count_in_first_member)
    options = {"data": ROWS, "environment": Counter, "group_size": 4, "judge": judge}
    summary = preferent.eval(model=qwen_model, baseline=qwen_model, out=tmp_path, **options)
    assert_agent_metrics(summary, "_baseline")
    assert summary["eval"]["win_rate"] == 0.875


def test_llm_judge_reads_whole_episodes(qwen_model, tmp_path, monkeypatch, server):
    server.handler = make_judge_handler(
        lambda text: float("increment" in text and "no tool other" not in text)
    )
    script_policies(monkeypatch, count_to_target, count_in_first_member)
    options = {
        "data": ROWS,
        "environment": Counter,
        "group_size": 4,
        "judge": "mock",
        "server": server.address,
    }
    summary = preferent.eval(model=qwen_model, baseline=qwen_model, out=tmp_path, **options)
    assert_agent_metrics(summary, "_baseline")
    assert summary["eval"]["win_rate"] == 0.875


def test_training_holds_out_tasks_of_one_prompt_and_reports_agent_metrics(train, qwen_model, monkeypatch):
    monkeypatch.setattr("preferent.text.evaluation.online.MAX_GROUP_SIZE", 4)
    monkeypatch.setattr("preferent.text.online_job.validate_sampler_log_probs", lambda *_: None)
    script_policies(monkeypatch, count_in_first_member, count_in_first_member, count_to_target)
    options = {"data": ROWS, "environment": Counter, "eval_fraction": 0.75, "group_size": 2}
    run = train("grpo", model=qwen_model, max_steps=1, batch_size=1, **options)
    summary = tiny.read_summary(run)
    assert (summary["data"]["train"], summary["data"]["held_out"]) == (2, 6)
    assert_agent_metrics(summary, "_before")
    assert tiny.read_metric(run, "success_rate") == [0.5]


def test_two_ranks_score_their_own_environments(qwen_model, tmp_path, monkeypatch):
    class LockedCounter(Counter):
        def __init__(self):
            self._lock = threading.Lock()  # It cannot be pickled.

    def read_values(environments):
        return [environment.value for environment in environments]

    script_policies(monkeypatch, count_to_target)
    options = {"data": ROWS[:3], "environment": LockedCounter, "reward": read_values, "group_size": 2}
    out = tmp_path / "out.jsonl"
    launched.call_on_two_ranks(lambda: preferent.sample(model=qwen_model, out=out, **options), tmp_path)
    assert [row["scores"] for row in tiny.read_rows(out)] == [[2, 2], [3, 3], [4, 4]]
