"""The two models that an evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from preferent.distributed.runtime import Runtime
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.evaluation import tensor_cores
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.trainable_model import load_engine


@dataclass(frozen=True)
class ModelPair:
    """Loads each model frozen from its files, so that the evaluation is of exactly what was exported.

    The default `dtype` is the device's evaluation dtype. Callers hold one model in memory at a time.
    """

    initial: ModelSource
    trained: ModelSource
    runtime: Runtime
    is_sharded: bool = False

    def load_initial(self, dtype: torch.dtype | None = None) -> Engine:
        return load_engine(self.initial, self.runtime, dtype, self.is_sharded)

    def load_trained(self, dtype: torch.dtype | None = None) -> Engine:
        return load_engine(self.trained, self.runtime, dtype, self.is_sharded)

    def tolerates_tf32(self, batcher: MicroBatcher, trees: Sequence[PrefixTree]) -> bool:
        """Return whether TF32 is worthwhile for `trees`, and keeps the models' difference in log-probs."""
        if not tensor_cores.could_use_tf32(self.runtime.device_config, trees):
            return False
        log_probs: list[np.ndarray] = []
        for load_model in (self.load_initial, self.load_trained):
            engine = load_model()
            if engine.model.dtype != torch.float32:
                return False
            log_probs.append(tensor_cores.run_sample(batcher, engine, engine.log_probabilities, trees))
            del engine
        return tensor_cores.is_margin_preserved(log_probs[1] - log_probs[0])
