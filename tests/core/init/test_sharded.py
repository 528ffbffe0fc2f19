import pytest
import torch
from torch import distributed, nn
from torch.distributed._tensor import DeviceMesh, DTensor, Shard

from fixkit import FixkitError, load_weights
from tests.core.init.models import on_meta


@pytest.fixture
def shard(tmp_path):
    """Call it to turn a module's weight into a DTensor, on a group of one rank."""
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)

    def shard(module):
        mesh = DeviceMesh("cpu", [0])
        shards = DTensor.from_local(module.weight.detach(), mesh, [Shard(0)], run_check=False)
        module.weight = nn.Parameter(shards)

    yield shard
    distributed.destroy_process_group()


def test_a_sharded_model_is_refused(reference, shard, launch):
    model = on_meta()
    shard(model.body[0])
    with pytest.raises(FixkitError, match=r"body\.0\.weight \(DTensor\) is sharded"):
        load_weights(model, reference.state_dict())
    launch()
    with pytest.raises(FixkitError, match="before the model is sharded"):
        model.load_state_dict(reference.state_dict())


def test_loaded_weights_survive_sharding_and_to_empty(reference, shard, launch):
    launch()
    model = on_meta()
    model.load_state_dict(reference.state_dict())
    shard(model.body[0])
    model.to_empty(device="cpu")
    assert torch.equal(model.body[0].weight.to_local(), reference.body[0].weight)
