import logging
from contextlib import nullcontext

import pytest

from preferent.kernels import fast_path
from tests.kernels.interpreter import interpret_triton


@pytest.fixture
def fallback_messages(monkeypatch):
    """The messages of fast paths that fail their check."""
    messages = []
    logger = logging.Logger("fallbacks")
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    monkeypatch.setattr(fast_path, "logger", logger)
    return messages


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend_device(request, fallback_messages):
    """The device for each implementation of an op: torch, interpreted Triton, and compiled Triton."""
    with interpret_triton() if request.param == "interpreter" else nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"
    assert fallback_messages == []
