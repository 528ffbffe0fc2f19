"""The simulator notices what the other tests rely on it to notice."""

import pytest
import torch

from fixkit.common.host_sync import PendingRead, to_device, to_host
from tests.device import monitor
from tests.device.simulator import DEVICE, NAME, OTHER_DEVICE

SYNCS = {
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x),
    "from a list": lambda x: torch.tensor([1], device=x.device),
    "index from the host": lambda x: x[torch.tensor([1])],
}


@pytest.mark.parametrize("operation", SYNCS.values(), ids=SYNCS)
def test_a_sync_is_counted_and_cannot_be_captured(operation):
    values = torch.ones(4, device=DEVICE)
    with monitor.counting_syncs() as syncs:
        operation(values * 2)
    assert [place.partition(":")[0] for place in syncs] == [__name__]
    with pytest.raises(RuntimeError, match="capturing"), monitor.Graph().capture():
        operation(values)


@pytest.mark.parametrize("other", ["cpu", OTHER_DEVICE])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2, device=other)


def test_new_memory_is_junk():
    assert torch.empty(3, device=DEVICE).isnan().all()


def test_autocast_follows_cuda():
    values = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(NAME, torch.float16):
        assert (values @ values).dtype == torch.float16
        assert (values @ values).log_softmax(1).dtype == torch.float32


def test_a_graph_replays_on_new_values():
    values, graph = torch.ones(2, device=DEVICE), monitor.Graph()
    with graph.capture():
        total = (values * 2).sum()
    values.fill_(3)
    graph.replay()
    assert total == 12


def test_mps_lacks_float64_and_some_operators():
    values = torch.eye(2, device=DEVICE)
    with monitor.as_on_mps():
        with pytest.raises(TypeError, match="float64"):
            values.double()
        with pytest.raises(NotImplementedError):
            torch.geqrf(values)


def test_values_of_any_kind_share_one_sync():
    given = [
        torch.tensor(True),
        torch.arange(6).view(2, 3).T,
        torch.tensor(1.5).bfloat16().expand(3),
        torch.ones(0),
        torch.tensor([2.5], dtype=torch.float64),
    ]
    with monitor.counting_syncs() as syncs:
        first, *others = (to_device(tensor, DEVICE) for tensor in given)
        waiting = PendingRead(first)
        *values, nothing = to_host(*others, None)
        assert waiting.has_arrived
    assert (len(syncs), nothing) == (1, None)
    torch.testing.assert_close([waiting.result(), *values], given, rtol=0, atol=0)


def test_a_parameter_comes_to_the_host_too():
    assert to_host(torch.nn.Parameter(torch.ones(2, device=DEVICE)))[0].is_cpu
