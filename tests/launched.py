"""Runs code on two gloo ranks. They are forked, so they have this process's imports and monkeypatches."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from operator import attrgetter
from typing import NamedTuple

import pytest
import torch
from accelerate import PartialState
from torch.distributed.fsdp import FSDPModule

import preferent
import preferent.optim.sharded_adamw  # Each rank would import FSDP and distributed checkpoints again.
from preferent.common import signals
from preferent.errors import Interrupted
from preferent.runs import checkpoint
from preferent.runs.run_directory import RunDirectory

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TIMEOUT_SECONDS = 280
WORLD_SIZE = 2

requires_fsdp_reset = pytest.mark.skipif(
    not hasattr(FSDPModule, "reset_iter_state"), reason="needs a newer torch"
)


class RankResults(NamedTuple):
    """`output` is the standard output and error of rank 0, and then of rank 1."""

    exit_codes: list[int]
    output: str


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def call_on_two_ranks(function, directory, check=True):
    """Call `function()` in two processes that have torchrun's variables. No launcher ends a survivor."""
    port, log_paths = find_free_port(), [directory / f"rank-{rank}.log" for rank in range(WORLD_SIZE)]

    def run_rank(rank):
        gc.freeze()  # A collection would copy every page of the parent.
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORLD_SIZE}
        variables |= {"LOCAL_WORLD_SIZE": WORLD_SIZE, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()})
        sys.stdout = sys.stderr = log_paths[rank].open("w", buffering=1)
        PartialState._reset_state()
        function()

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=(rank,)) for rank in range(WORLD_SIZE)]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(deadline - time.monotonic())
        exit_codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    results = RankResults(exit_codes, "".join(path.read_text() for path in log_paths))
    assert None not in exit_codes, f"A rank was still running after {TIMEOUT_SECONDS} s:\n{results.output}"
    assert not (check and any(exit_codes)), results.output
    return results


def run_on_two_ranks(jobs, directory, check=True):
    """Each job is a command's name and its options, which may include those of `run_job`."""
    for command, _ in jobs:
        attrgetter(command)(preferent).import_function()
    return call_on_two_ranks(lambda: [run_job(name, **options) for name, options in jobs], directory, check)


def run_job(command, signal_at=(0, 0, 0), collective_timeout=0, apply_patches=None, **options):
    """Run one command on this rank.

    Args:
        signal_at: A step, a rank, and the signal that this rank gets when the step is logged.
        collective_timeout: Seconds, set on an earlier job's process group. The first checkpoint then takes
            twice as long to write.
        apply_patches: It is called with a `MonkeyPatch` that lasts for this job.
    """
    log_metrics, save_tensors = RunDirectory.log_metrics, checkpoint.save_tensors

    def log_and_signal(run, metrics, durable):
        log_metrics(run, metrics, durable)
        if (metrics["step"], run.distributed.rank) == signal_at[:2]:
            signal.raise_signal(signal_at[2])

    def save_slowly(path, tensors, metadata):
        time.sleep(2 * collective_timeout * (metadata.get("steps") == 1))
        save_tensors(path, tensors, metadata)

    if collective_timeout:
        torch.distributed.distributed_c10d.set_timeout(timedelta(seconds=collective_timeout))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(signals, "GRACE_PERIOD_SECONDS", 2)
        patch.setattr(RunDirectory, "log_metrics", log_and_signal)
        patch.setattr(checkpoint, "save_tensors", save_slowly)
        if apply_patches:
            apply_patches(patch)
        try:
            attrgetter(command)(preferent)(**options)
        except Interrupted as error:
            print(error)
