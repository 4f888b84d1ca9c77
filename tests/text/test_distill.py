"""`distill`. The oracle is the KL divergence between two unmodified transformers models."""

import signal

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import preferent
from preferent.errors import ConfigError, Interrupted, ModelError, ServerError
from preferent.text.data.completion_parser import CompletionParser
from preferent.text.distill import Distill
from preferent.text.modeling import reverse_kl
from preferent.text.modeling.lm_head import LMHead
from tests import tiny
from tests.host_sync import forbid_host_sync
from tests.mock_vllm import run_mock_vllm
from tests.scripted_episodes import add
from tests.text.chat_templates import make_call, make_tokenizer
from tests.tiny import read_metric, read_summary

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.make_pairs(40)]
OPTIONS = {"data": PROMPTS, "max_new_tokens": 4, "max_steps": 3, "batch_size": 4, "group_size": 2}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has another architecture and width than the student, and prefers some tokens in any context."""
    directory = tiny.save_model(
        tmp_path_factory.mktemp("teacher"), "phi", hidden_size=48, initializer_range=0.02
    )
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.lm_head.bias.data[40:100] += 4
    model.save_pretrained(directory)
    return directory


class RecordingDistill(Distill):
    def losses(self, step):
        yield from super().losses(step)
        self.sequences = [sequence for tree in self.get_step_trees(step) for sequence in tree]
        self.gradients = {name: value.grad.clone() for name, value in self.engine.model.named_parameters()}


def run_first_step(model, output_directory, **options):
    options = (
        OPTIONS | {"max_steps": 1, "eval_fraction": 0, "precision": "fp32", "token_budget": 48} | options
    )
    job = RecordingDistill(preferent.distill.config(model=model, out=output_directory, **options))
    job.execute()
    return job


def compute_distribution(model, sequences, temperature=1.0):
    logits = [
        model(torch.tensor(ids[None]).long()).logits[0, :-1][scored[1:]] for ids, scored, _ in sequences
    ]
    return Categorical(logits=torch.cat(logits) / temperature)


def assert_gradients_equal(job, student):
    expected = {name: parameter.grad for name, parameter in student.named_parameters()}
    torch.testing.assert_close(job.gradients, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("student_architecture", "teacher_architecture"), [("qwen3", "gemma2"), ("bloom", "granite")]
)
def test_local_teacher_gives_exact_kl_and_gradient(
    model_of, tmp_path, monkeypatch, student_architecture, teacher_architecture
):
    monkeypatch.setattr(reverse_kl, "_CPU_CHUNK_LOGITS", 1000)
    directories = model_of(student_architecture), model_of(teacher_architecture)
    job = run_first_step(directories[0], tmp_path, teacher=directories[1], temperature=0.8)
    models = [AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager") for path in directories]
    expected = kl_divergence(*(compute_distribution(model, job.sequences, 0.8) for model in models)).mean()
    expected.backward()
    assert (
        read_metric(tmp_path)
        == read_metric(tmp_path, "teacher_kl")
        == pytest.approx([expected.item()], rel=1e-4)
    )
    assert_gradients_equal(job, models[0])


def test_server_teacher_gives_sampled_kl_and_its_policy_gradient(model, teacher, tmp_path):
    with run_mock_vllm(teacher) as server:
        job = run_first_step(model, tmp_path, teacher=server.name, teacher_server=server.url)
    student = AutoModelForCausalLM.from_pretrained(model)
    targets = torch.cat([torch.tensor(ids[scored]) for ids, scored, _ in job.sequences])
    log_probs, teacher_log_probs = (
        compute_distribution(each, job.sequences).log_prob(targets) for each in (student, server.model)
    )
    log_ratio = (log_probs - teacher_log_probs).detach()
    (log_ratio * log_probs).mean().backward()
    assert read_metric(tmp_path, "teacher_kl") == pytest.approx([log_ratio.mean().item()], rel=1e-4)
    assert_gradients_equal(job, student)


def test_reward_adds_grpo_loss_and_unscored_completions_are_distilled(model, teacher, tmp_path, train):
    def score_first_half(completions):
        return [0, 1, 3, 2] + [None] * 4

    options = {"teacher": teacher, "reward": score_first_half, "max_new_tokens": 12}
    once, twice = (
        run_first_step(model, tmp_path / str(weight), teacher_weight=weight, **options) for weight in (1, 2)
    )
    without_reward = run_first_step(model, tmp_path / "kl", teacher=teacher, max_new_tokens=12)
    differences = {name: twice.gradients[name] - gradient for name, gradient in once.gradients.items()}
    torch.testing.assert_close(differences, without_reward.gradients, rtol=1e-3, atol=1e-5)
    assert not torch.allclose(once.gradients["lm_head.weight"], differences["lm_head.weight"], atol=1e-3)


def test_training_lowers_held_out_kl(train, teacher):
    summary = read_summary(
        train("distill", teacher=teacher, eval_fraction=0.3, **OPTIONS | {"max_steps": 14, "lr": 1e-2})
    )
    assert summary["better"], summary["verdict"]
    assert summary["eval"]["teacher_kl"] < 0.5 * summary["eval"]["teacher_kl_before"]


@pytest.mark.parametrize("uses_server", [False, True])
def test_unchanged_student_is_not_better(train, teacher, uses_server):
    with run_mock_vllm(teacher) as server:
        options = (
            {"teacher": server.name, "teacher_server": server.url} if uses_server else {"teacher": teacher}
        )
        summary = read_summary(
            train("distill", lr=0, eval_fraction=0.1, **OPTIONS | options | {"max_steps": 1})
        )
    assert not summary["better"]
    assert summary["eval"]["teacher_kl_reduction"] == pytest.approx(0, abs=1e-6)
    assert summary["eval"]["teacher_kl"] > 1


def test_episodes_from_rollout_server_are_distilled_without_tool_results(tmp_path, monkeypatch):
    def parse_as_call(parser, *arguments, parse=CompletionParser.parse):
        parsed = parse(parser, *arguments)
        parsed.message["tool_calls"] = [make_call("add", {"left": 1, "right": 2})]
        return parsed

    monkeypatch.setattr(CompletionParser, "parse", parse_as_call)
    tokenizer = make_tokenizer("qwen2_5")
    student, teacher = (
        tiny.save_model(tmp_path / name, name, tokenizer, eos_token_id=list(range(10, 200)))
        for name in ("llama", "qwen3")
    )
    options = {"teacher": teacher, "tools": add, "max_turns": 2, "batch_size": 1, "max_new_tokens": 8}
    with run_mock_vllm(student) as server:
        job = run_first_step(student, tmp_path / "run", rollout_server=server.url, **options)
    assert all(np.diff(sequence.scored.astype(int)).tolist().count(1) == 2 for sequence in job.sequences)
    models = server.model, AutoModelForCausalLM.from_pretrained(teacher)
    expected = kl_divergence(*(compute_distribution(model, job.sequences) for model in models)).mean()
    assert read_metric(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-4)
    assert read_metric(tmp_path / "run", "sampler_log_prob_error")[0] < 1e-4


def test_resumed_run_equals_uninterrupted_run(train, teacher, stop_after):
    options = OPTIONS | {
        "teacher": teacher,
        "updates": 2,
        "max_steps": 4,
        "lora_rank": 4,
        "precision": "bf16",
    }
    stop_after(1, signal.SIGTERM)
    with pytest.raises(Interrupted):
        train("distill", **options)
    tiny.assert_same_run(train("distill", **options), train("distill", "uninterrupted", **options))


@pytest.mark.parametrize("teacher_vocab_size", [290, 310])
def test_logits_of_all_tokens_never_exist(monkeypatch, teacher_vocab_size):
    class LargestTensorMode(TorchDispatchMode):
        max_size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.max_size = max(self.max_size, result.numel())
            return result

    monkeypatch.setattr(reverse_kl, "_CPU_CHUNK_LOGITS", 300 * 50)
    student_head, teacher_head = (
        LMHead(torch.nn.Linear(4, size), 1, None) for size in (300, teacher_vocab_size)
    )
    states, saved_sizes = torch.randn(1000, 4, requires_grad=True), []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with LargestTensorMode() as mode:
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            kl, _ = reverse_kl.compute_reverse_kl(
                student_head, states, teacher_head, torch.randn(1000, 4), torch.zeros(1000).long(), 1
            )
        kl.sum().backward()
    assert max(mode.max_size, sum(saved_sizes)) <= 310 * 50
    assert (kl > 0).all() and states.grad.isfinite().all()


def test_reverse_kl_has_no_host_sync():
    with torch.device("meta"):
        head, states = LMHead(torch.nn.Linear(4, 300), 1, 2.0), torch.empty(9, 4, requires_grad=True)
        targets = torch.empty(9, dtype=torch.long)
    with forbid_host_sync(uses_triton=False):
        reverse_kl.compute_reverse_kl(head, states, head, states.detach(), targets, 0.5)[0].sum().backward()
    assert states.grad.shape == states.shape


def test_teacher_with_other_tokenizer_is_rejected(train, teacher, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<tool>"])
    options = OPTIONS | {"model": tiny.save_model(tmp_path / "student", tokenizer=tokenizer)}
    with pytest.raises(ModelError, match=r"another tokenizer.*'<tool>'"):
        train("distill", teacher=teacher, **options)
    with run_mock_vllm(teacher) as server:
        with pytest.raises(ServerError, match="another tokenizer"):
            train("distill", teacher=server.name, teacher_server=server.url, **options)
        with pytest.raises(ServerError, match="one of: served-model"):
            train("distill", teacher="absent", teacher_server=server.url, **options)


@pytest.mark.parametrize(
    "options", [{"teacher_weight": 2}, {"teacher_server": "http://127.0.0.1", "top_k": 5}]
)
def test_option_without_effect_or_with_bias_is_rejected(options):
    with pytest.raises(ConfigError, match=list(options)[-1].replace("_", "-")):
        preferent.distill.config(model="student", teacher="teacher", data=PROMPTS, out="run", **options)
