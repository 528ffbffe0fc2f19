"""Collectives on a backend that, like NCCL, takes only tensors on this rank's own device."""

import pytest
import torch
from torch import distributed

from fixkit.common.distributed import all_gather, collective_device, world_groups
from tests.device.loop import Model, assert_syncs, outcomes, train
from tests.device.simulator import NAME, OTHER_DEVICE


class Done(distributed.Work):
    def wait(self, timeout=None):
        return True


class Mirror(distributed.ProcessGroup):
    """A group of two, in one process: the other rank sends what this one does."""

    @property
    def _device_types(self):
        return [torch.device(NAME)]

    def allreduce(self, tensors, options):
        for tensor in tensors:
            assert str(tensor.device) == OTHER_DEVICE
            tensor.mul_(2)
        return Done()

    def allgather(self, outputs, inputs, options):
        assert str(inputs[0].device) == OTHER_DEVICE
        for output in outputs[0]:
            output.copy_(inputs[0])
        return Done()


@pytest.fixture(scope="module", autouse=True)
def _two_ranks():
    distributed.Backend.register_backend("mirror", lambda *_: Mirror(0, 2), devices=[NAME])
    distributed.init_process_group("mirror", store=distributed.HashStore(), rank=0, world_size=2)
    yield
    distributed.destroy_process_group()


def test_token_counts_are_summed_on_the_models_device_whichever_is_current():
    ours = train(Model().to(OTHER_DEVICE), sharding="ddp", wrapped=True)
    torch.testing.assert_close(ours.weights, train(Model(), config=None).weights)
    assert ("loss", "loss.weigh_by_tokens") in outcomes(ours.report, "fixed")
    # Each pass here may synchronise gradients, so the ranks exchange counts twice in an update.
    assert_syncs(ours.syncs, 2)


def test_objects_and_weights_are_sent_from_the_current_device():
    with torch.sim.device(OTHER_DEVICE):
        assert all_gather(world_groups(), "value") == {0: "value"}
        assert str(torch.empty(0, device=collective_device()).device) == OTHER_DEVICE
