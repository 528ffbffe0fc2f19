"""A random initialization is never taken for a result, however small the model."""

import pytest
import torch
from torch import nn

from fixkit.fixes.init.compare import Relation, compare
from fixkit.fixes.init.tensor_refs import Submodule


def relation(model, source):
    return compare(Submodule.whole(model), source.state_dict(), []).relation


def matrices(count, shape, initialize=nn.init.normal_):
    return nn.ParameterList(initialize(torch.empty(shape)) for _ in range(count))


def with_zero_rows(tensor):
    tensor.normal_()[:-1] = 0
    return tensor


@pytest.mark.parametrize("initialize", [nn.init.normal_, nn.init.uniform_, with_zero_rows])
@pytest.mark.parametrize(
    ("count", "shape"),
    [(1, (1, 1)), (1, (1, 3)), (1, (2, 2)), (2, (2, 2)), (4, (3, 3)), (1, (30, 4))],
)
def test_tiny_random_matrices_are_not_derived(count, shape, initialize):
    torch.manual_seed(0)
    source = matrices(count, shape, initialize)
    found = {relation(matrices(count, shape, initialize), source) for _ in range(100)}
    assert found <= {Relation.UNRELATED, Relation.UNKNOWN}


def test_what_every_build_has_in_common_is_no_evidence():
    def build():
        model = matrices(2, (32, 32))
        model.append(torch.arange(1024.0).sin().view(32, 32))
        model.extend([torch.ones(32, 32), torch.zeros(32, 32), torch.arange(32.0)])
        return model

    torch.manual_seed(0)
    assert relation(build(), build()) is Relation.UNRELATED


@pytest.mark.parametrize("fill", [0.0, 77.0, float("nan"), float("inf")])
def test_uninitialized_memory_is_unrelated(fill):
    model = matrices(2, (32, 32), lambda tensor: tensor.fill_(fill))
    assert relation(model, matrices(2, (32, 32))) is Relation.UNRELATED


def test_a_small_result_is_derived():
    torch.manual_seed(0)
    source = matrices(1, (4, 4))
    model = matrices(1, (4, 4), lambda tensor: source[0].detach() + tensor.normal_() / 10)
    assert relation(model, source) is Relation.DERIVED


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_cast_is_the_same(dtype):
    source = matrices(2, (100, 100))
    model = nn.ParameterList(p.detach().t().contiguous().t().to(dtype) for p in source)
    assert relation(model, source) is relation(model.float(), source) is Relation.SAME
    model[1].data[-1, -1] += 1
    assert relation(model, source) is Relation.DERIVED
