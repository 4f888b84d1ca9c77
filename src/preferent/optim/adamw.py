"""The interface, the parameter groups and the checkpoint keys that both AdamW implementations share."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from preferent.errors import RunDirectoryError
from preferent.kernels.adamw import AdamWSettings, reconstruct_fp32

# Key prefixes of the stored format, beside "weight" and "remainder".
EXP_AVG_KEY, EXP_AVG_SQ_KEY = "mean", "square"


class Optimizer(Protocol):
    """One step is `backward` for each micro-batch, then `reduce_gradients`, and then `step`."""

    def backward(self, loss: Tensor, is_last: bool = False) -> None:
        """With `is_last`, communication may overlap this pass. A wrong value costs only time."""

    def start_reduction(self) -> None:
        """Launch this step's remaining communication without waiting, so that no rank waits for this one."""

    def reduce_gradients(self) -> None:
        """Sum the gradients over the ranks."""

    def discard_gradients(self) -> None:
        """Undo an aborted step. Every rank must call it."""

    def compute_grad_norm(self) -> float:
        """The global L2 norm of the reduced gradients."""

    def step(self, step: int, lr: float, weight_decay: float, grad_clip_divisor: float) -> None:
        """Apply update number `step` (from 1), and clear the gradients."""

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the master weights and the moments, keyed by "PREFIX/parameter name"."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """`state` may come from either implementation, in either precision."""

    def release(self) -> None:
        """Leave the trained fp32 parameters in the model, and free the optimizer state."""


class ParameterGroup(NamedTuple):
    skips_weight_decay: bool
    lr_multiplier: float

    def adjust_settings(self, settings: AdamWSettings) -> AdamWSettings:
        weight_decay = 0.0 if self.skips_weight_decay else settings.weight_decay
        return settings._replace(lr=settings.lr * self.lr_multiplier, weight_decay=weight_decay)


def get_parameter_group(name: str, parameter: Tensor, lr_multipliers: Mapping[str, float]) -> ParameterGroup:
    """`lr_multipliers` is keyed by a prefix of the parameter's name."""
    matches = (multiplier for prefix, multiplier in lr_multipliers.items() if name.startswith(prefix))
    return ParameterGroup(parameter.ndim < 2, next(matches, 1.0))


def get_stored_tensor(state: Mapping[str, Tensor], key: str, size: int) -> Tensor | None:
    """The flattened checkpoint entry for `key`: the first of its `size` values, or None for new token rows.

    Version 1 loaded some multimodal models without their wrapper, and never added embedding rows.
    """
    stored = state.get(key if key in state else key.replace("language_model.", "", 1))
    if stored is None and "trainable_tokens_delta" in key:
        return None
    if stored is None or stored.numel() > size:
        raise RunDirectoryError(
            f"The checkpoint has no entry {key} of {size} values, so it belongs to another model. "
            "Start the run again with another --out."
        )
    return stored.flatten()


def read_master_weight(
    state: Mapping[str, Tensor], name: str, size: int, span: slice = slice(None)
) -> Tensor | None:
    """Like `get_stored_tensor`, but returns a copy of `span` of the parameter `name`, in fp32."""
    if (rounded := get_stored_tensor(state, f"weight/{name}", size)) is None:
        return None
    remainder = get_stored_tensor(state, f"remainder/{name}", size) if rounded.itemsize == 2 else None
    values = rounded.detach()[span]
    return values.clone() if remainder is None else reconstruct_fp32(values, remainder[span])
