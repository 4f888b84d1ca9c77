"""Finds host synchronization without a GPU, by running a model on the meta device.

Reading a value of a meta tensor raises, as do ops whose output shape depends on values.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from preferent.kernels import fast_path

_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_ALLOCATION_PREFIXES = ("empty", "new_empty", "_unsafe_view", "unsafe_split")


class _ConstructorGuard(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if function in _CONSTRUCTORS and output.is_meta:
            assert torch.is_tensor(args[-1]), f"{function.__name__} copies to the device, and blocks"
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(index, list | np.ndarray) for index in indices), "host indices block"
        return output


class _TransferGuard(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output = op(*args, **kwargs)
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves(output)):
            # An op other than a copy takes a host scalar as a kernel argument.
            min_ndim = 0 if op is torch.ops.aten._to_copy.default else 1
            reads_host = any(
                torch.is_tensor(leaf) and leaf.is_cpu and leaf.ndim >= min_ndim for leaf in tree_leaves(args)
            )
            assert not reads_host or kwargs.get("non_blocking"), f"{op} copies to the device, and blocks"
            if not op.is_view and not op.__name__.startswith(_ALLOCATION_PREFIXES):
                self._launches.append(op.__name__)
        return output


@contextmanager
def forbid_host_sync(uses_triton=True):
    """Raise on a blocking copy to the meta device. Yields a list that receives the name of each kernel.

    With `uses_triton`, ops run their Triton launchers, and each launch is skipped.
    """
    launches = []
    with pytest.MonkeyPatch.context() as patch, _ConstructorGuard(), _TransferGuard(launches):
        if uses_triton:
            jit = pytest.importorskip("triton.runtime.jit")
            patch.setattr(jit.JITFunction, "run", lambda kernel, *_, **__: launches.append(kernel.__name__))
            patch.setattr(fast_path, "TRITON_DEVICE_TYPES", {"meta"})
            patch.setattr(fast_path, "verify_fast_path", lambda *_: True)
        yield launches
