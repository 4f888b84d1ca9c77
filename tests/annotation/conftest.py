from contextlib import ExitStack

import pytest

from preferent.annotation.config import AnnotateConfig
from preferent.workflows.annotate import prepare_store


@pytest.fixture
def build_store(tmp_path):
    """A function that prepares a label store as `annotate` does, without serving it."""
    with ExitStack() as stack:

        def build(data, **options):
            defaults = {"store": tmp_path / "task.labels"} if isinstance(data, list) else {}
            return stack.enter_context(prepare_store(AnnotateConfig(data=data, **defaults | options)))

        yield build
