"""Generates one completion at a time, and reports its text while it is decoded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os.path import commonprefix

import numpy as np

from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation.backend import GenerationRequest, SampledCompletion, SamplingParams
from preferent.text.generation.native_backend import NativeGenerationBackend, NativeSession
from preferent.text.modeling.engine import Engine


class StreamingSession:
    """A prompt that extends an earlier prompt and its completion reuses their KV cache."""

    def __init__(self, session: NativeSession, renderer: ChatRenderer, stop_strings: Sequence[str]) -> None:
        self._session, self._renderer, self._stop_strings = session, renderer, stop_strings

    def generate(self, request: GenerationRequest, write_text: Callable[[str], None]) -> SampledCompletion:
        """Pass each new part of the completion's text to `write_text`. `request.group_size` must be 1."""
        self._session.submit(request)
        sequence, written_text = self._session.scheduler.waiting[-1], ""
        while not (finished := self._session.step()):
            token_ids = np.array(sequence.token_ids, np.int32)
            text = self._renderer.parse_completion(request.prompt_ids, token_ids, truncated=True).text
            text = remove_unstable_suffix(text, self._stop_strings)
            # The parser removes the content delimiter only once it is complete.
            is_delimiter = self._renderer.turn_format.content_start.startswith(text)
            if text.startswith(written_text) and not is_delimiter:
                write_text(text[len(written_text) :])
                written_text = text
        completion = finished[0].completion
        write_text(completion.text[len(commonprefix([completion.text, written_text])) :])  # noqa: RUF071
        return completion


@contextmanager
def open_streaming_session(
    engine: Engine, renderer: ChatRenderer, sampling_params: SamplingParams
) -> Iterator[StreamingSession]:
    backend = NativeGenerationBackend(engine, renderer, sampling_params)
    # The host sees tokens only between rounds, so a round ends whenever it waits for the device anyway.
    backend.limits = backend.limits._replace(steps_per_round=backend.limits.poll_interval)
    with backend.open_session() as session:
        assert isinstance(session, NativeSession)
        yield StreamingSession(session, renderer, sampling_params.stop)


def remove_unstable_suffix(text: str, stop_strings: Sequence[str]) -> str:
    """Remove what later tokens may change: an incomplete UTF-8 sequence, and the prefix of a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    prefix_lengths = (
        length for stop in stop_strings for length in range(1, len(stop)) if text.endswith(stop[:length])
    )
    return text[: len(text) - max(prefix_lengths, default=0)]
