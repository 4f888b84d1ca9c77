import gc
import os
import signal
from functools import cache

import pytest

# Tiny models gain nothing from threads, and the tests run in parallel.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests compare bits or start several processes. CUDA_VISIBLE_DEVICES=0 runs the others on a GPU.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# A shell starts background jobs with SIGINT ignored, and some tests rely on KeyboardInterrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Returns the directory of a tiny random model of the given architecture."""
    from tests import tiny

    return cache(lambda architecture: tiny.save_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture
def model(model_of):
    return model_of("llama")


@pytest.fixture
def train(model, tmp_path):
    """Runs a command on the tiny Llama with small settings, and returns its run directory."""
    import preferent
    from tests import tiny

    def run_command(command, out="run", **options):
        data = tiny.make_rated_rows(20) if command == "kto" else tiny.make_pairs(20)
        defaults = {
            "model": model,
            "data": data,
            "batch_size": 8,
            "lr": 3e-3,
            "precision": "fp32",
            "eval_fraction": 0,
        }
        getattr(preferent, command)(out=tmp_path / out, **defaults | options)
        return tmp_path / out

    return run_command


@pytest.fixture(autouse=True)
def _skip_plots(request, monkeypatch):
    """Plotting takes longer than a tiny run, so only tests with the `plots` marker do it."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("preferent.runs.reporting.plots.render_figures", lambda *_: {})


@pytest.fixture
def stop_after(monkeypatch):
    """Raises a signal when the given step is logged, so that the run stops after the next step."""
    from preferent.runs.run_directory import RunDirectory

    def schedule_signal(step, signal_number=signal.SIGINT):
        log_metrics = RunDirectory.log_metrics

        def log_and_signal(run, metrics, durable):
            log_metrics(run, metrics, durable)
            if metrics["step"] == step:
                monkeypatch.setattr(RunDirectory, "log_metrics", log_metrics)
                signal.raise_signal(signal_number)

        monkeypatch.setattr(RunDirectory, "log_metrics", log_and_signal)

    return schedule_signal


@pytest.fixture
def server():
    """A mock judge server that prefers completions with the word "please"."""
    from tests import mock_server

    handler = mock_server.make_judge_handler(lambda text: float("please" in text))
    with mock_server.run_mock_server(handler) as running_server:
        yield running_server


def pytest_collection_finish():
    """Every run ends with a garbage collection, which would spend half a second on the libraries' objects."""
    gc.freeze()


def pytest_sessionfinish():
    """Triton's bindings would report their frozen types as leaks."""
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device; set CUDA_VISIBLE_DEVICES")
