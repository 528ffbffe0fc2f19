import pytest
import torch
from torch.testing import assert_close

from tests.core.newest_stack import ranks
from tests.processes import run, two_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(*two_ranks(), "-m", ranks.__name__, folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("loss", ranks.LOSSES)
@pytest.mark.parametrize("layout", ranks.LAYOUTS)
def test_two_ranks_get_the_unpatched_losses_and_gradients(outcomes, layout, loss):
    for rank in outcomes:
        (unpatched, _), (fixed, statuses) = rank[layout, loss]
        if "fp32" in layout:
            unpatched, fixed = torch.utils._pytree.tree_map(torch.Tensor.float, (unpatched, fixed))
        assert_close(fixed, unpatched, equal_nan=True)
        assert all(grad.isfinite().all() for _, grads, _ in fixed for grad in grads)
        if layout == "tensor-parallel head" or loss in ("full logits", "after a silent write"):
            assert statuses == {"not_needed"}
        else:
            assert statuses == {"fixed"}


@pytest.mark.parametrize("head", ranks.SLICE_SIZES)
@pytest.mark.parametrize("layout", ranks.HEADLESS_LAYOUTS)
def test_a_head_that_is_found_is_chunked_on_two_ranks(outcomes, layout, head):
    for rank in outcomes:
        (unpatched, _), (fixed, statuses) = rank[layout, head]
        assert_close(fixed, unpatched, equal_nan=True)
        assert statuses == {"fixed"}
