"""Connects a command to the vLLM server of `--rollout-server`, and verifies what that server holds."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from preferent.common.hashing import hash_text
from preferent.distributed.runtime import Runtime
from preferent.errors import ServerError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.tokenized_dataset import TokenizedDataset
from preferent.text.generation import vllm_validation
from preferent.text.generation.backend import GenerationBackend, SamplingParams
from preferent.text.generation.completion_builder import CompletionBuilder
from preferent.text.generation.vllm_backend import ServedPolicy, VLLMBackend
from preferent.text.generation.vllm_client import VLLMClient
from preferent.text.generation.vllm_weights import FullWeightPublisher, load_adapter, select_publisher
from preferent.text.judges.credentials import get_credentials, restrict_default_key
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.loading import get_stop_ids
from preferent.text.modeling.trainable_model import load_engine

logger = logging.getLogger(__name__)

WEIGHTS_DIRECTORY = "rollout-weights"


def build_vllm_client(config: Any, url: str, flag: str) -> VLLMClient:
    """The default API key goes to one server only: a judge's, else a teacher's, else the rollout server."""
    urls = (getattr(config, name, None) for name in ("server", "teacher_server", "rollout_server"))
    with restrict_default_key([next(filter(None, urls))]):
        credentials = get_credentials(url)
    return VLLMClient(url, flag, credentials.headers, credentials.redact, credentials.key_variable)


def compute_max_sequence_length(config: Any, prompts: TokenizedDataset) -> int:
    """Return an upper bound on the length of a prompt with its completion or episode."""

    if getattr(config, "uses_tools", False):
        return prompts.max_length
    return min(prompts.max_length, int(max(prompts.lengths)) + config.max_new_tokens)


class RolloutServer:
    """Every rank makes each call. The constructor runs the checks that need no local weights."""

    def __init__(
        self,
        config: Any,
        source: ModelSource,
        renderer: ChatRenderer,
        prompts: TokenizedDataset,
        runtime: Runtime,
    ) -> None:
        self._config, self._source, self._renderer, self._runtime = config, source, renderer, runtime
        self._client = client = build_vllm_client(config, config.rollout_server, "--rollout-server")
        with runtime.distributed.broadcast_errors():
            base_cards = [card for card in client.list_models() if not card.is_adapter]
            if not base_cards:
                raise client.build_error(f"lists no model. Serve {source.base_name}.")
            self._card = base_cards[0]
            vllm_validation.validate_tokenizer(client, self._card.name, renderer.tokenizer)
            vllm_validation.validate_context_length(
                client, self._card, compute_max_sequence_length(config, prompts)
            )

    def build_frozen_backend(self, engine: Engine, sampling_params: SamplingParams) -> VLLMBackend:
        """An adapter stays loaded on the server, where later commands find it by its content."""
        source, distributed = self._source, self._runtime.distributed
        policy = ServedPolicy(self._card.name, f"preferent-{source.fingerprint}")
        if source.adapter_config:
            directory = source.get_adapter_weights_path().parent.resolve()
            name = f"preferent-{hash_text(f'{directory} {source.fingerprint}'):016x}"
            policy = policy._replace(model_name=name)
            with distributed.broadcast_errors():
                if distributed.is_main and all(card.name != name for card in self._client.list_models()):
                    load_adapter(self._client, name, directory)
        hint = f"Serve {source.base_name}."
        if source.adapter_config:
            hint += " If the adapter has more than plain LoRA layers, serve and sample a merged copy."
        self._validate_weights(policy, engine, hint)
        return self._build_backend(policy, engine, sampling_params)

    @contextmanager
    def open_training_backend(
        self, engine: Engine, sampling_params: SamplingParams, run_directory: Path
    ) -> Iterator[VLLMBackend]:
        """`engine` must have its initial weights. After the block, the server has its initial state again."""
        config, source, dtype = self._config, self._source, self._runtime.device_config.dtype
        publisher = select_publisher(engine.model, uses_adapter=config.lora_rank > 0)(
            self._client,
            self._card,
            engine.model,
            run_directory / WEIGHTS_DIRECTORY,
            self._runtime,
            config.max_staleness,
        )
        update_count = 0

        def publish_weights(version: int) -> ServedPolicy:
            nonlocal update_count
            policy, update_count = publisher.publish(version), update_count + 1
            # A server may ignore some tensors silently. That shows only once the weights have moved.
            if update_count.bit_count() == 1:
                hint = f"It did not apply the weights of step {version}. Check its log."
                self._validate_weights(policy, engine, hint)
            return policy

        with closing(publisher):
            policy = publisher.start()
            hint = f"Restart it with {source.base_name}."
            if source.adapter_config and isinstance(publisher, FullWeightPublisher):
                # The server's weights are replaced only once they are known to be the adapter's base.
                base_source = ModelSource(source.base_name, source.trust_remote_code)
                self._validate_weights(policy, load_engine(base_source, self._runtime, dtype), hint)
                policy = publisher.publish(0)
            self._validate_weights(policy, engine, hint)
            with self._runtime.distributed.broadcast_errors():
                if sampling_params.temperature != 1:
                    vllm_validation.validate_log_prob_mode(self._client, policy, self._renderer.tokenizer)
            with closing(self._build_backend(policy, engine, sampling_params)) as backend:
                backend.publish_weights = publish_weights
                yield backend

    def _validate_weights(self, policy: ServedPolicy, engine: Engine, hint: str) -> None:
        vllm_validation.validate_weights(
            self._client, policy, engine, self._renderer.tokenizer, self._runtime, hint
        )

    def _build_backend(
        self, policy: ServedPolicy, engine: Engine, sampling_params: SamplingParams
    ) -> VLLMBackend:
        stop_token_ids = get_stop_ids(engine.model, self._renderer)
        builder = CompletionBuilder(self._renderer, sampling_params, stop_token_ids)
        return VLLMBackend(self._client, policy, builder, sampling_params)


def load_server_backend(
    config: Any,
    source: ModelSource,
    renderer: ChatRenderer,
    prompts: TokenizedDataset,
    runtime: Runtime,
    sampling_params: SamplingParams,
    is_baseline: bool,
) -> GenerationBackend | None:
    """Return a backend for a frozen model. For a baseline that the server cannot sample, return None."""
    try:
        server = RolloutServer(config, source, renderer, prompts, runtime)
        engine = load_engine(source, runtime, runtime.device_config.dtype)
        return server.build_frozen_backend(engine, sampling_params)
    except ServerError:
        if not is_baseline:
            raise
    logger.info(f"--rollout-server does not serve the baseline {source.display_name}, so it runs locally.")
    return None
