"""Recognizes a failed allocation, which most of torch's backends report as a plain RuntimeError."""

# The wording of torch's CUDA, MPS and CPU allocators, of cuBLAS, and of C++.
_PHRASES = ("out of memory", "allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)
