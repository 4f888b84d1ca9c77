import re
from pathlib import Path

import pytest
import torch
from torch import nn

import preferent
from preferent.text.modeling import patching


def test_only_patching_module_assigns_forward():
    source_paths = Path(preferent.__file__).parent.glob("text/**/*.py")
    paths = [path for path in source_paths if re.search(r"\.forward = |, \w+\.forward =", path.read_text())]
    assert paths == [Path(patching.__file__)]


def test_wrap_forward_passes_previous_forward_and_options():
    def scale_output(forward, inputs, factor):
        return factor * forward(inputs)

    module = nn.ReLU()
    patching.wrap_forward(module, scale_output, factor=3)
    assert module(torch.tensor([-1, 2])).tolist() == [0, 6]


def test_override_forwards_restores_forward_after_error():
    module, inputs = nn.ReLU(), torch.tensor([-1, 2])
    with pytest.raises(KeyError), patching.override_forwards({module: torch.neg}):
        assert module(inputs).tolist() == [1, -2]
        raise KeyError
    assert module(inputs).tolist() == [0, 2]
    assert "forward" not in vars(module)
