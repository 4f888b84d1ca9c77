"""`chat`: read user messages, and stream each model's response to standard output."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from preferent.common.formatting import escape_control_characters
from preferent.data.records import Example, Message
from preferent.distributed.runtime import Runtime
from preferent.errors import DataError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.generation.backend import GenerationRequest, SamplingParams
from preferent.text.generation.streaming import StreamingSession, open_streaming_session
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.modeling.trainable_model import load_engine
from preferent.workflows.deployment.config import ChatConfig

logger = logging.getLogger(__name__)

_CLEAR_COMMAND, _EXIT_COMMAND = "/clear", "/exit"


class ChatModel:
    """A model and its conversation. The weights are not loaded until `open_session` is called."""

    def __init__(self, model: str | Path, config: ChatConfig) -> None:
        self._source = resolve_source(model, config.trust_remote_code, config.quantize)
        self._source.require_language_model("chat")
        self._renderer = ChatRenderer.from_config(self._source, config)
        context_length = self._renderer.context_length
        self._max_length = min(config.max_length or context_length, context_length)
        self._sampling_params = SamplingParams(
            config.max_new_tokens,
            config.temperature,
            config.top_p,
            config.top_k,
            config.stop,
            self._max_length,
        )
        self.history: list[Message] = []
        if self._renderer.bare_strings:
            logger.info(f"{model} uses no chat template, so it continues each message as plain text.")

    def open_session(self, runtime: Runtime, resources: ExitStack) -> StreamingSession:
        engine = load_engine(self._source, runtime, runtime.device_config.dtype)
        return resources.enter_context(open_streaming_session(engine, self._renderer, self._sampling_params))

    def write_response(self, session: StreamingSession, text: str, seed: list[int]) -> None:
        messages, prompt_ids = self._build_prompt(text)
        completion = session.generate(GenerationRequest(prompt_ids, seed), _write_escaped)
        _write_escaped("\n")
        if completion.truncated:
            logger.info("The response reached --max-new-tokens or --max-length.")
        if not self._renderer.bare_strings:
            self.history = [*messages, completion.message]

    def _build_prompt(self, text: str) -> tuple[list[Message], TokenIds]:
        """Drop the oldest turns until the response has `max_new_tokens`, or half of `max_length`."""
        reserved_length = min(self._sampling_params.max_new_tokens, self._max_length // 2)
        for start_index in range(0, len(self.history) + 1, 2):
            messages = [*self.history[start_index:], {"role": "user", "content": text}]
            example = Example(text if self._renderer.bare_strings else messages, location="The conversation")
            (prompt_ids,) = self._renderer.encode_prompts([example])
            if len(prompt_ids) + reserved_length <= self._max_length:
                break
        if len(prompt_ids) >= self._max_length:
            raise DataError(
                f"The message has {len(prompt_ids):,} tokens with its chat template, and the limit is "
                f"{self._max_length:,} (--max-length, or the model's context length). Shorten it."
            )
        if start_index:
            logger.info(f"The oldest {start_index} messages are dropped, to fit {self._max_length:,} tokens.")
        return messages, prompt_ids


def run_chat(config: ChatConfig) -> None:
    references = {"baseline": config.baseline, "model": config.model}
    models = {label: ChatModel(model, config) for label, model in references.items() if model is not None}
    runtime, is_interactive = Runtime(config.precision), not config.prompt and sys.stdin.isatty()
    with ExitStack() as resources:
        sessions = {label: model.open_session(runtime, resources) for label, model in models.items()}
        for message_index, text in enumerate(config.prompt or _read_lines(is_interactive)):
            if text.strip() == _EXIT_COMMAND:
                return
            for label, model in models.items():
                if text.strip() == _CLEAR_COMMAND:
                    model.history = []
                    continue
                if len(models) > 1:
                    _write_escaped(f"[{label}] ")
                try:
                    model.write_response(
                        sessions[label], _validate_encoding(text), [config.seed, message_index]
                    )
                except DataError as error:
                    if not is_interactive:
                        raise
                    logger.error(str(error))


def _read_lines(is_interactive: bool) -> Iterator[str]:
    """Yield each line of standard input that is not blank."""
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` line editing and history.
        logger.info(f"{_CLEAR_COMMAND} starts a new conversation. {_EXIT_COMMAND} or Ctrl-D exits.")
    while True:
        try:
            line = input("> " if is_interactive else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise DataError(f"Standard input is not valid {error.encoding}. Convert it.") from error
        if line.strip():
            yield line.removesuffix("\r")


def _validate_encoding(text: str) -> str:
    """Python passes on undecodable bytes as lone surrogates, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"The message is not valid UTF-8 at character {error.start}. Convert it.") from error
    return text


def _write_escaped(text: str) -> None:
    print(escape_control_characters(text), end="", flush=True)
