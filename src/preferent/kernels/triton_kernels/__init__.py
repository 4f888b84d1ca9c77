"""Triton kernels and their launchers. Each op imports its own on first use, since Triton may be missing."""


def round_up_to_power_of_2(size: int) -> int:
    """0 stays 0. Triton's own function adds microseconds to each launch."""
    return size and 1 << (size - 1).bit_length()
