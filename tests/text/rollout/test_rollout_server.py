"""`--rollout-server`, against a mock that loads each update with plain transformers or peft."""

import threading

import pytest
from safetensors.torch import load_file, save_file

import preferent
from preferent.errors import ConfigError, ServerError
from preferent.text.generation import vllm_client, vllm_validation
from preferent.text.modeling import trainable_model
from tests import launched, tiny
from tests.mock_vllm import RequestError, run_mock_vllm
from tests.tiny import read_metric, score_lowercase_fraction

PROMPTS = [{"prompt": row["prompt"][0]["content"]} for row in tiny.make_pairs(40)]


@pytest.fixture(autouse=True)
def _shorten_probes_and_retries(monkeypatch):
    monkeypatch.setattr(vllm_validation, "_PROBE_LENGTH", 3)
    monkeypatch.setattr(vllm_client, "RETRY_DELAYS_SECONDS", (0.0,))


@pytest.fixture(autouse=True)
def _train_plain_lora(request, monkeypatch):
    """A random model's adapter would also train the embeddings of the chat template's tokens."""
    if "embedding_rows" not in request.node.name:
        monkeypatch.setattr(trainable_model, "find_untrained_template_tokens", lambda *_: set())


@pytest.fixture
def vllm(model):
    with run_mock_vllm(model) as server:
        yield server


@pytest.fixture
def train_on_server(train):
    def run_command(server, command="grpo", out="run", **options):
        defaults = {"data": PROMPTS, "reward": score_lowercase_fraction, "rollout_server": server.url}
        defaults |= {"max_new_tokens": 3, "max_steps": 3, "batch_size": 2, "group_size": 4}
        return train(command, out, **defaults | options)

    return run_command


def is_rollout_request(path, body):
    return path == "/v1/completions" and "stop_token_ids" in body


def assert_initial_state(server, run):
    assert (server.weights_path, server.adapters) == (server.root, {})
    assert server.resumed_event.is_set()
    assert not (run / "rollout-weights").exists()


@pytest.mark.parametrize(
    "options", [{"max_staleness": 2, "lr": 1e-2}, {"max_staleness": 2, "lora_rank": 8, "lr": 2e-2}]
)
def test_stale_rollouts_learn_reward(vllm, train_on_server, options):
    run = train_on_server(vllm, max_steps=16, group_size=32, eval_fraction=0.3, **options)
    summary = tiny.read_summary(run)
    assert summary["better"], summary["verdict"]
    assert summary["eval"]["reward"] > summary["eval"]["reward_before"] + 0.05
    assert read_metric(run, "staleness") == [0, 1] + [2] * 14
    assert max(read_metric(run, "sampler_kl")) > 1e-3
    assert sum(is_rollout_request(*request) for request in vllm.requests) == 16 * 2
    assert_initial_state(vllm, run)


@pytest.mark.parametrize(
    ("command", "architecture", "options"),
    [
        ("grpo", "llama", {"temperature": 0.7, "updates": 2, "max_steps": 4, "stop": ("e",), "beta": 0.1}),
        ("ppo", "mixtral", {}),
        ("reinforce", "qwen3", {"lora_rank": 4}),
    ],
)
def test_server_samples_from_current_weights(model_of, train_on_server, command, architecture, options):
    model = model_of(architecture)
    with run_mock_vllm(model) as server:
        run = train_on_server(server, command, model=model, lr=2e-2, warmup=0, **options)
    assert max(read_metric(run, "sampler_log_prob_error")) < 1e-4
    assert min(read_metric(run, "grad_norm")) > 0
    salts = [body["cache_salt"] for path, body in server.requests if is_rollout_request(path, body)]
    assert len(set(salts)) == len(salts) // 2  # One per rollout of two prompts
    assert_initial_state(server, run)


@pytest.mark.parametrize(("architecture", "lora_rank"), [("gpt2", 4), ("qwen3", 0)])
def test_adapter_with_embedding_rows_is_sent_merged(
    model_of, train, train_on_server, architecture, lora_rank
):
    adapter = train("sft", "sft", model=model_of(architecture), lora_rank=4, lr=2e-2, max_steps=1, warmup=0)
    with run_mock_vllm(model_of(architecture)) as server:
        run = train_on_server(server, model=adapter, lora_rank=lora_rank, lr=2e-2, warmup=0, max_steps=2)
    assert max(read_metric(run, "sampler_log_prob_error")) < 1e-4
    assert not server.list_requests("/v1/load_lora_adapter")
    assert_initial_state(server, run)


def test_generation_overlaps_training(vllm, train_on_server):
    """The second rollout cannot finish until the weights of step 1 arrive, which must not wait for it."""
    update_event, timeouts = threading.Event(), []
    rollout_prompts = []

    def block_second_rollout(path, body):
        if path == "/v1/load_lora_adapter" and body["lora_name"].endswith("-1"):
            update_event.set()
        if is_rollout_request(path, body):
            rollout_prompts.append(body["prompt"])
            if body["prompt"] == second_prompt_ids:
                timeouts.append(not update_event.wait(20))

    second_prompt_ids = None
    options = {"batch_size": 1, "max_steps": 2, "lora_rank": 4}
    vllm.before_request = block_second_rollout
    train_on_server(vllm, out="synchronous", **options)
    second_prompt_ids = rollout_prompts[1]
    update_event.clear()
    assert read_metric(train_on_server(vllm, max_staleness=1, **options), "staleness") == [0, 1]
    assert timeouts == [False]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_server_outage_saves_run_that_resumes_to_uninterrupted_result(
    model, vllm, train_on_server, lora_rank
):
    def fail_from_third_rollout(path, body):
        return sum(is_rollout_request(*request) for request in vllm.requests) > 4

    vllm.before_request = fail_from_third_rollout
    options = {"lora_rank": lora_rank, "max_steps": 4}
    with pytest.raises(ServerError, match=r"is not responding .* run the same command to resume"):
        train_on_server(vllm, **options)
    # The first server still holds the weights of step 2, as it does after the trainer is killed.
    vllm.before_request = lambda path, body: False
    resumed = train_on_server(vllm, **options)
    assert_initial_state(vllm, resumed)
    assert sum(is_rollout_request(*request) for request in vllm.requests) <= 4 + 4 + 4
    with run_mock_vllm(model) as other_server:
        tiny.assert_same_run(resumed, train_on_server(other_server, out="uninterrupted", **options))
    assert train_on_server(other_server, **options) == resumed  # A finished run needs no server.


def test_hanging_server_raises_after_health_timeout(vllm, train_on_server, monkeypatch):
    monkeypatch.setattr(vllm_client, "HEALTH_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(vllm_client, "HEALTH_TIMEOUT_SECONDS", 0.5)
    release_event = threading.Event()

    def hang_from_first_rollout(path, body):
        return any(is_rollout_request(*request) for request in vllm.requests) and release_event.wait(60)

    vllm.before_request = hang_from_first_rollout
    with pytest.raises(ServerError, match="/health timed out"):
        train_on_server(vllm, max_staleness=1)
    release_event.set()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_server_with_other_weights_is_rejected_and_unchanged(train_on_server, tmp_path, lora_rank):
    path = tiny.save_model(tmp_path / "other") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"] *= 0.5
    save_file(tensors, path, {"format": "pt"})
    with run_mock_vllm(path.parent) as server, pytest.raises(ServerError, match="holds other weights"):
        train_on_server(server, lora_rank=lora_rank)
    assert not server.list_requests("/collective_rpc")
    assert_initial_state(server, tmp_path / "run")


def test_server_with_other_tokenizer_is_rejected(model, train_on_server):
    tokenizer = tiny.build_tokenizer()
    tokenizer.decode = lambda token_ids: tiny.build_tokenizer().decode(token_ids[::-1])
    with (
        run_mock_vllm(model, tokenizer=tokenizer) as server,
        pytest.raises(ServerError, match="another tokenizer"),
    ):
        train_on_server(server)


@pytest.mark.parametrize(
    ("server_options", "options", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"max_model_len": 32}, {"max_new_tokens": 30}, "takes 32 tokens"),
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_misconfigured_server_raises_before_first_rollout(
    model, train_on_server, server_options, options, message
):
    with run_mock_vllm(model, **server_options) as server, pytest.raises(ServerError, match=message):
        train_on_server(server, **options)
    assert not any(is_rollout_request(*request) for request in server.requests)


def test_server_that_ignores_updates_raises(vllm, train_on_server):
    vllm.call_worker_method = lambda body: {"results": [None]}
    with pytest.raises(ServerError, match="did not apply the weights of step 1"):
        train_on_server(vllm, lr=2e-2, warmup=0)


def test_api_key_is_sent_and_redacted(vllm, train_on_server, monkeypatch):
    def reject_key(path, body):
        raise RequestError(401, "secret-key is invalid")

    monkeypatch.setenv("PREFERENT_API_KEY", "secret-key")
    vllm.before_request = reject_key
    with pytest.raises(ServerError, match=r"\[key\] is invalid.*PREFERENT_API_KEY"):
        train_on_server(vllm)
    assert vllm.authorizations == {"Bearer secret-key"}


@pytest.mark.parametrize("options", [{"shard": True}, {"lora_rank": 4}])
def test_two_ranks_equal_one(vllm, model, train_on_server, tmp_path, options):
    common = {"data": PROMPTS, "reward": score_lowercase_fraction, "rollout_server": vllm.url, "model": model}
    common |= {"max_new_tokens": 3, "max_steps": 2, "batch_size": 3, "group_size": 4, "lr": 3e-3}
    common |= {"precision": "fp32", "eval_fraction": 0} | options
    expected = train_on_server(vllm, **common | {"shard": False})
    launched.run_on_two_ranks([("grpo", common | {"out": tmp_path / "ranks"})], tmp_path)
    assert read_metric(tmp_path / "ranks", "grad_norm") == pytest.approx(
        read_metric(expected, "grad_norm"), rel=1e-3
    )
    assert max(read_metric(tmp_path / "ranks", "sampler_log_prob_error")) < 1e-4
    assert_initial_state(vllm, tmp_path / "ranks")


def test_staleness_without_server_raises(train):
    with pytest.raises(ConfigError, match="--max-staleness is 1, and must be used with --rollout-server"):
        train("grpo", reward="math", max_staleness=1)


def test_greedy_samples_of_adapter_equal_native_samples(vllm, train, tmp_path):
    options = {"model": train("sft", lora_rank=4, lr=2e-2), "data": PROMPTS[:3], "precision": "fp32"}
    options |= {"temperature": 0, "group_size": 2, "max_new_tokens": 6}
    served = preferent.sample(out=tmp_path / "served.jsonl", rollout_server=f"{vllm.url}/v1", **options)
    assert tiny.read_rows(served) == tiny.read_rows(
        preferent.sample(out=tmp_path / "native.jsonl", **options)
    )
    assert sum(is_rollout_request(*request) for request in vllm.requests) == 3


def test_eval_samples_baseline_locally_but_requires_served_model(vllm, model, model_of, tmp_path):
    options = {"data": PROMPTS[:2], "judge": score_lowercase_fraction, "rollout_server": vllm.url}
    options |= {"max_new_tokens": 2, "precision": "fp32"}
    preferent.eval(model=model, baseline=model_of("qwen3"), out=tmp_path / "served", **options)
    assert sum(is_rollout_request(*request) for request in vllm.requests) == 2
    with pytest.raises(ServerError, match="holds other weights"):
        preferent.eval(model=model_of("qwen3"), baseline=model, out=tmp_path / "other", **options)
