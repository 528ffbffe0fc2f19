import pytest
import torch
from torch import distributed, nn
from torch.distributed._tensor import DeviceMesh, DTensor, Shard

from fixkit import FixkitError, load_weights
from tests.core.init.models import (
    on_meta,
    run_init,
)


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


def test_a_dtensor_is_loaded(reference, shard, launch):
    launch()
    for load in (load_weights, nn.Module.load_state_dict):
        model = on_meta()
        shard(model.body[0])
        weight = model.body[0].weight
        load(model, reference.state_dict())
        assert model.body[0].weight is weight
        assert torch.equal(weight.to_local(), reference.body[0].weight)


def test_a_model_under_zero_3_is_refused(reference, launch):
    model = on_meta()
    model.body[0].weight.ds_id = 0  # How DeepSpeed marks what it has partitioned.
    with pytest.raises(FixkitError, match="ZeRO-3"):
        load_weights(model, reference.state_dict())
    launch()
    with pytest.warns(UserWarning, match="no-op"):
        model.load_state_dict(reference.state_dict())
    with pytest.raises(FixkitError, match="meta device"):
        run_init(model)


def test_loaded_weights_survive_sharding_and_to_empty(reference, shard, launch):
    launch()
    model = on_meta()
    model.load_state_dict(reference.state_dict())
    shard(model.body[0])
    model.to_empty(device="cpu")
    assert torch.equal(model.body[0].weight.to_local(), reference.body[0].weight)
