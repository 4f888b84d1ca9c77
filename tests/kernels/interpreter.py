"""Runs Triton kernels without a GPU, in this process. TRITON_INTERPRET would have to precede every import."""

from contextlib import contextmanager
from functools import cache

import pytest

from preferent.kernels import fast_path


@contextmanager
def interpret_triton():
    """Dispatch CPU tensors to the Triton kernels, and interpret them. The interpreter has no bf16 `dot`."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    import triton.language as tl
    from triton.runtime.jit import JITFunction

    get_interpreted = cache(interpreter.InterpretedFunction)

    def call_device_function(function, *args, **kwargs):
        return get_interpreted(function.fn).rewrite()(*args, **kwargs)

    def launch_kernel(function, *args, **kwargs):
        # The interpreter would patch `tl.core` in each call of `tl.sum` and the like, and never undo it.
        scope = interpreter._patch_lang(tl.sum.fn)
        try:
            return get_interpreted(function.fn).run(*args, **kwargs)
        finally:
            scope.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", launch_kernel)
        patch.setattr(JITFunction, "__call__", call_device_function)
        patch.setattr(fast_path, "TRITON_DEVICE_TYPES", {"cpu", "cuda"})
        yield
