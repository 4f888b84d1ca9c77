import torch

from preferent.distributed.runtime import Runtime
from preferent.optim.master_weights import MasterWeights
from preferent.text.rollout.reference_weights import ReferenceWeights


def test_activation_keeps_layout_and_leaves_policy_storage_unchanged():
    model = torch.nn.Linear(3, 2)
    flat = MasterWeights(dict(model.named_parameters()), torch.float32, torch.device("cpu")).flat
    initial, reference = flat.clone(), ReferenceWeights(model, Runtime("fp32"))
    flat += 1
    with reference.activate():
        assert torch.equal(flat, initial + 1)  # A checkpoint may be reading it.
        assert torch.equal(model.bias, initial[6:])
        assert model.bias.untyped_storage() is model.weight.untyped_storage()
        assert model.bias.storage_offset() == 6
    assert model.weight.data_ptr() == flat.data_ptr()
