"""Gradients as views of one flat buffer, all-reduced in buckets while the last backward pass still runs."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from preferent.distributed.context import DistributedContext
from preferent.kernels.adamw import get_chunk_size

logger = logging.getLogger(__name__)

# Summing this many bf16 gradients adds less error than each already has. Longer sums continue in fp32.
MAX_BF16_ACCUMULATIONS = 8
MIN_BUCKET_SIZE = 2**23


class _Bucket(NamedTuple):
    span: slice
    names: list[str]


class GradientBuffer:
    """`parameters` are in the model's order, and `slices` locate them in the buffer, in its order.

    Every rank all-reduces every bucket once per step, in one order, whatever its number of micro-batches.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        slices: Mapping[str, slice],
        distributed: DistributedContext,
    ) -> None:
        self._parameters, self._slices, self._distributed = parameters, slices, distributed
        self._buckets = _build_buckets(list(parameters), slices) if distributed.world_size > 1 else []
        self._all_reduces: list[Any] = []  # Of the first buckets, in this step
        self._early_total: Tensor | None = None  # What was all-reduced before a further backward pass came
        self._fp32_grad: Tensor | None = None
        self._can_overlap = bool(self._buckets)
        self._accumulation_count = 0
        self._allocate()

    @property
    def total(self) -> Tensor:
        """The step's gradient, after `reduce`. The caller zeroes it, and then calls `end_step`."""
        return self._grad if self._fp32_grad is None else self._fp32_grad

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self._all_reduces and self._early_total is None:
            self._begin_second_sum()
        if self._grad.dtype != torch.float32 and self._accumulation_count == MAX_BF16_ACCUMULATIONS:
            self._accumulate_in_fp32()
        self._accumulation_count += 1
        if is_last and self._can_overlap:
            self._run_overlapped_backward(loss)
        else:
            loss.backward()

    def start_reduction(self) -> None:
        while len(self._all_reduces) < len(self._buckets):
            self._launch_next_bucket()

    def reduce(self) -> None:
        if not self._buckets:
            if self._fp32_grad is not None:
                self._accumulate_in_fp32()
            return
        self.start_reduction()
        # This has no timeout, so the wait below covers only communication.
        needs_second_sum = self._distributed.all_reduce_max(self._early_total is not None)
        self._wait()
        if needs_second_sum:
            logger.info("A backward pass followed the one expected last, so the all-reduce will not overlap.")
            if self._early_total is None:
                self._begin_second_sum()
            self._distributed.barrier()
            self._all_reduces = []
            self.start_reduction()
            self._wait()
            assert self._early_total is not None
            self.total.add_(self._early_total)

    def discard(self) -> None:
        self.start_reduction()
        self._wait()
        self._grad.zero_()
        self.total.zero_()
        self.end_step()

    def end_step(self) -> None:
        self._all_reduces, self._early_total, self._accumulation_count = [], None, 0
        if not self._buckets:
            self._fp32_grad = None

    def _allocate(self) -> None:
        parameter = next(iter(self._parameters.values()))
        grad = parameter.new_zeros(max(span.stop for span in self._slices.values()))
        is_reduced_in_copy = self._buckets and grad.dtype != torch.float32
        self._fp32_grad = torch.zeros_like(grad, dtype=torch.float32) if is_reduced_in_copy else None
        self._grad = grad
        for name, parameter in self._parameters.items():
            parameter.grad = grad[self._slices[name]].view_as(parameter)

    def _begin_second_sum(self) -> None:
        """Waiting for the first sum here could deadlock, so further gradients go to new buffers."""
        early_total = self.total
        self._allocate()
        self._early_total, self._can_overlap, self._accumulation_count = early_total, False, 0

    def _accumulate_in_fp32(self, span: slice = slice(None)) -> None:
        if self._fp32_grad is None:
            self._fp32_grad = torch.zeros_like(self._grad, dtype=torch.float32)
        chunk_size = get_chunk_size(self._grad)
        chunks = zip(self._fp32_grad[span].split(chunk_size), self._grad[span].split(chunk_size), strict=True)
        for fp32_chunk, bf16_chunk in chunks:
            fp32_chunk += bf16_chunk
            bf16_chunk.zero_()
        self._accumulation_count = 0

    def _run_overlapped_backward(self, loss: Tensor) -> None:
        pending_names = [set(bucket.names) for bucket in self._buckets]

        def mark_ready(bucket_index: int, name: str, *_: object) -> None:
            pending_names[bucket_index].discard(name)
            while len(self._all_reduces) < len(self._buckets) and not pending_names[len(self._all_reduces)]:
                self._launch_next_bucket()

        with ExitStack() as stack:
            for bucket_index, bucket in enumerate(self._buckets):
                for name in bucket.names:
                    # Unlike a tensor's hook, this also runs after a kernel has added to `.grad` in place.
                    node = get_gradient_edge(self._parameters[name]).node
                    stack.callback(node.register_hook(partial(mark_ready, bucket_index, name)).remove)
            loss.backward()
        self.start_reduction()

    def _launch_next_bucket(self) -> None:
        span = self._buckets[len(self._all_reduces)].span
        if self._fp32_grad is not None:
            self._accumulate_in_fp32(span)
        self._all_reduces.append(torch.distributed.all_reduce(self.total[span], async_op=True))

    def _wait(self) -> None:
        for all_reduce in self._all_reduces:
            all_reduce.wait()


def _build_buckets(model_order: list[str], slices: Mapping[str, slice]) -> list[_Bucket]:
    """Return contiguous buckets, in the order in which a backward pass completes them."""
    indices = {name: index for index, name in enumerate(model_order)}
    buckets: list[_Bucket] = []
    for name, span in slices.items():
        if buckets:
            last_span, names = buckets[-1]
            if last_span.stop - last_span.start < MIN_BUCKET_SIZE and indices[names[-1]] < indices[name]:
                buckets[-1] = _Bucket(slice(last_span.start, span.stop), [*names, name])
                continue
        buckets.append(_Bucket(span, [name]))
    return sorted(buckets, key=lambda bucket: -indices[bucket.names[0]])
