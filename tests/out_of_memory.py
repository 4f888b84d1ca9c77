"""Makes the training passes of a text model run out of memory."""

import os

import torch

from preferent.text.modeling.engine import Engine


def limit_pass_tokens(patch, max_token_count, in_backward=False, rank="0", first_pass=0):
    """From training pass `first_pass` of `rank` on, a larger pass fails between the model's two layers.

    Return the list that receives the token count of each failure.
    """
    failures, pass_indices, initialize = [], iter(range(10**6)), Engine.__init__

    def fail(token_count):
        failures.append(token_count)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def check_pass(layer, arguments, output):
        token_count = output.shape[1]
        if not output.requires_grad or os.environ.get("RANK", "0") != rank:
            return
        if next(pass_indices) >= first_pass and token_count > max_token_count:
            output.register_hook(lambda _: fail(token_count)) if in_backward else fail(token_count)

    def initialize_with_hook(engine, model, *arguments, **options):
        initialize(engine, model, *arguments, **options)
        model.get_decoder().layers[0].register_forward_hook(check_pass)

    patch.setattr(Engine, "__init__", initialize_with_hook)
    return failures
