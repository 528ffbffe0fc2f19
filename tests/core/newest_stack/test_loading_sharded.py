import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from fixkit.common.lazy_tensor import LazyTensor
from fixkit.fixes.init.tensor_refs import tensor_refs
from tests.cases import launch
from tests.core.newest_stack import loading_ranks


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return launch(loading_ranks.__name__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("case", loading_ranks.case)
def test_on_two_ranks(check, case):
    check(case)


@pytest.mark.parametrize("rank", range(8))
def test_each_of_eight_ranks_reads_what_torch_would_give_it(rank):
    """HSDP over tensor parallelism. Shim: torch's fake process group, as sharding sends nothing."""
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
    try:
        # torch caches layouts by mesh, with the rank that it first saw.
        dp, tp = f"dp{rank}", f"tp{rank}"
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("copies", dp, tp))
        model = nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 3), nn.Linear(3, 1))
        full = {key: value.clone() for key, value in model.state_dict().items()}
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(model, mesh[tp], plan, src_data_rank=None)
        fully_shard(model, mesh=mesh["copies", dp])
        for ref in tensor_refs(model):
            stored = LazyTensor.of(ref.name, full[ref.name])
            ours = stored.read_region(ref.region, torch.full_like(ref.local, torch.nan))
            assert torch.equal(ours, ref.local)
    finally:
        distributed.destroy_process_group()
