"""Constructs the backend that runs in this process. `rollout.rollout_server` constructs a server's."""

from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation.backend import GenerationBackend, SamplingParams
from preferent.text.generation.native_backend import NativeGenerationBackend
from preferent.text.modeling.engine import Engine


def build_generation_backend(
    engine: Engine, renderer: ChatRenderer, sampling_params: SamplingParams
) -> GenerationBackend:
    """Return a backend that samples from `engine`, and keeps it in memory."""
    return NativeGenerationBackend(engine, renderer, sampling_params)
