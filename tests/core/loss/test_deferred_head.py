"""The logits' value is fixed when the head runs, and nothing is kept or copied without need."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import (
    Meter,
    TinyLM,
    batch,
    fix,
    grads,
    own_loss,
    pair,
    statuses,
)

IDS, LABELS = batch()


def by_hand(model):
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def with_master_copies(model):
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad
    torch.optim.SGD(masters, lr=0.1).step()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        parameter.data.copy_(master)


# torch 2.3 has no fused AdamW on a CPU.
FASTEST = {"fused": True} if torch.__version__ >= "2.4" else {"foreach": True}
UPDATES = {
    "fused optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.1, **FASTEST).step(),
    "by hand": by_hand,
    "master copies": with_master_copies,
    "load_state_dict": lambda model: model.load_state_dict(pair(seed=5, tied=True)[0].state_dict()),
}


@pytest.mark.parametrize("update", UPDATES)
def test_logits_read_after_an_update_have_their_old_value(update):
    outcomes = []
    for model in pair(tied=True)[:2]:
        with torch.no_grad():
            kept = [model(IDS)]
        for _ in range(3):
            model.zero_grad()
            kept.append(model(IDS) / 2)
            own_loss(kept[-1], LABELS).backward()
            UPDATES[update](model)
        outcomes.append([(logits.argmax(-1), logits.detach().sort().values) for logits in kept])
    assert_close(*outcomes)


def one_entry(parameter):
    parameter.data.view(-1)[-1] += 1


def swap(parameter):
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach() * 2))


WRITES = {
    "in place": lambda parameter: parameter.mul_(2),
    "through data": lambda parameter: parameter.data.copy_(parameter * 2),
    "one entry": one_entry,
    "new data": lambda parameter: setattr(parameter, "data", parameter * 2),
    "foreach": lambda parameter: torch._foreach_mul_([parameter.data], 2),
    "out": lambda parameter: torch.mul(parameter, 2, out=parameter.data),
    "numpy": lambda parameter: parameter.detach().numpy().__imul__(2),
    "swap_tensors": swap,
}


def in_a_flat_buffer(weight):
    weight.data = torch.stack([weight.data, weight.data])[1]


MEMORIES = {
    "own": lambda weight: None,
    "shared": lambda weight: weight.share_memory_(),
    "flat buffer": in_a_flat_buffer,
}


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("write", WRITES)
def test_a_teacher_that_is_the_student_s_earlier_weights_stays_chunked(write, memory):
    """As with EMA weights that are swapped in and out, SAM and MeZO."""
    *models, report = pair(tied=True)
    outcomes = []
    for model in models:
        MEMORIES[memory](model.head.weight)
        with torch.no_grad():
            teacher = model(IDS)
            for parameter in model.parameters():
                WRITES[write](parameter)
        loss = F.kl_div(model(IDS).log_softmax(-1), teacher.softmax(-1), reduction="sum")
        loss.backward()
        outcomes.append((loss, teacher.amax(-1), grads(model)))
    assert_close(*outcomes)
    assert statuses(report) == {"fixed"}
    assert teacher.lazy_storage.value is None


def test_a_write_through_an_earlier_numpy_view_of_the_weight():
    outcomes = []
    for model in pair()[:2]:
        array = model.head.weight.detach().numpy()
        logits = model(IDS).detach()
        array *= 2
        outcomes.append((logits.amax(-1), model(IDS).amax(-1)))
    assert_close(*outcomes)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("loss", [lambda z: z.logsumexp(-1).sum(), lambda z: z.cumsum(-1).sum()])
def test_weights_swapped_out_and_in_between_forward_and_backward(loss, autocast):
    """Under autocast torch saves a cast of the weight, so even a counted write is no error."""
    outcomes = []
    for model in pair(dtype=torch.float32)[:2]:
        weight, hidden = model.head.weight, model.embed(IDS)
        with torch.autocast("cpu", enabled=autocast):
            logits = model.head(hidden).float()
        with torch.no_grad():
            (weight if autocast else weight.data).neg_()
        result = loss(logits)
        with torch.no_grad():
            (weight if autocast else weight.data).neg_()
        result.backward()
        outcomes.append((result, model.embed.weight.grad))
    assert_close(*outcomes, **({"rtol": 2**-6, "atol": 2**-6} if autocast else {}))


def test_functional_call():
    outcomes = []
    for model in pair()[:2]:
        weights = {name: value.detach() * 2 for name, value in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, IDS)
        weights["head.weight"].zero_()
        outcomes.append((logits.amax(-1), model(IDS).amax(-1)))
    assert_close(*outcomes)


def test_autocast_and_grad_mode_count_as_of_the_head():
    outcomes = []
    for model in pair(dtype=torch.float32)[:2]:
        with torch.autocast("cpu", torch.bfloat16):
            half = model(IDS)
        with torch.no_grad():
            frozen = model(IDS)
        full = model(IDS)
        with torch.autocast("cpu", torch.bfloat16):
            top = full.amax(-1)
        assert not frozen.logsumexp(-1).requires_grad
        outcomes.append((half.amax(-1), top, frozen.amax(-1)))
    assert_close(*outcomes)


def test_the_input_of_the_head_may_change_afterwards():
    outcomes = []
    for model in pair()[:2]:
        hidden = model.embed(IDS).detach()
        logits = model.head(hidden)
        hidden.zero_()
        outcomes.append(logits.logsumexp(-1))
    assert_close(*outcomes)


def snapshot_of(logits):
    return logits.lazy_storage.node.saved_head.snapshot.values


def address(tensor):
    """``data_ptr`` would count as a write."""
    return torch._C._data_address(tensor)


def test_a_weight_is_copied_only_for_logits_that_outlive_a_backward_pass():
    _, model, _ = pair()
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer, start = torch.optim.AdamW(model.parameters()), address(model.head.weight)
    teacher_logits, kept = teacher(IDS), []
    for _ in range(2):
        kept.append(model(IDS))
        assert address(snapshot_of(kept[-1])) == start
        F.kl_div(kept[-1].log_softmax(-1), teacher_logits.softmax(-1), reduction="sum").backward()
    optimizer.step()
    assert address(snapshot_of(teacher_logits)) == address(teacher.head.weight)
    assert address(snapshot_of(kept[0])) == address(snapshot_of(kept[1])) != start
    assert address(model.head.weight) == start


def test_dropping_old_logits_does_not_copy_the_weight_that_new_ones_share():
    """As with an EMA teacher, whose logits are rebound only after the next forward pass."""
    _, model, _ = pair()
    with torch.no_grad():
        logits = model(IDS)
        model.head.weight.mul_(0.9)
        start = address(model.head.weight)
        logits = model(IDS)
    assert address(snapshot_of(logits)) == address(model.head.weight) == start


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("hidden", [8, 64])
def test_logits_that_outlive_backward_keep_the_smaller_of_weight_and_values(hidden, autocast):
    *models, report = pair(dtype=torch.float32, hidden=hidden)
    for model in models:
        with torch.autocast("cpu", enabled=autocast):
            logits = model(IDS)
        if model is models[0]:
            expected = logits.detach()
        else:
            snapshot = weakref.ref(logits.lazy_storage.node.saved_head.snapshot)
        start = address(model.head.weight)
        own_loss(logits.float(), LABELS).backward()
        torch.optim.SGD(model.parameters(), 1).step()
        assert address(model.head.weight) == start
    assert (snapshot() is None) == (hidden > IDS.numel())
    assert statuses(report) == {"fixed"}
    assert_close(logits.detach().sort().values, expected.sort().values)


def test_logits_that_a_loss_still_needs_stay_deferred_after_a_backward_pass():
    _, model, _ = pair(hidden=64)
    later = model(IDS)
    own_loss(model(IDS), LABELS).backward()
    assert later.lazy_storage.value is None
    loss = own_loss(later, LABELS)
    loss.backward(retain_graph=True)
    assert later.lazy_storage.value is None


def test_a_teacher_s_stored_logits_leave_the_student_chunked():
    *models, report = pair()
    for model in models:
        with torch.no_grad():
            teacher = model(IDS.flip(0)).softmax(-1)
            teacher.sort()
        F.kl_div(model(IDS).log_softmax(-1), teacher, reduction="sum").backward()
    assert_close(*map(grads, models))
    assert statuses(report) == {"fixed"}


@pytest.mark.parametrize("trains", [False, True])
def test_a_running_average_of_logits_does_not_keep_every_step(trains):
    outcomes, heads = [], []
    for model in pair()[:2]:
        average = 0
        for _ in range(30):
            with torch.no_grad():
                logits = model(IDS)
                if type(logits) is not torch.Tensor:
                    heads.append(weakref.ref(logits.lazy_storage.node.saved_head))
                average = 0.9 * average + 0.1 * logits
                if trains:
                    model.head.weight.mul_(0.99)
            assert sum(head() is not None for head in heads) <= (3 if trains else 13)
        outcomes.append(average)
    assert_close(*outcomes)


def test_a_label_s_log_probability_equals_its_entry_in_evaluation():
    _, model, _ = pair()
    with torch.no_grad():
        log_probs = model(IDS).log_softmax(-1)
        assert ((log_probs == log_probs.gather(-1, IDS[..., None])).sum(-1) == 1).all()


def test_the_weight_s_storage_is_left_as_it_was_found():
    _, model, _ = pair()
    model(IDS[:, :5]).amax(-1)  # First uses import modules, which keeps frames alive.
    gc.collect()
    model(IDS).amax(-1)
    assert not torch._C._is_cow_tensor(model.head.weight)


def test_kept_logits_do_not_pile_up_copies_of_a_weight_that_is_larger_than_they_are():
    model = torch.nn.Sequential(torch.nn.Linear(400, 32_000))
    fixkit.apply(model, {"loss": {"head": "0"}, "report": False})
    kept = []
    with torch.no_grad():
        for _ in range(4):
            kept.append(model(torch.zeros(390, 400)))
            model[0].weight.add_(1)
    assert [type(logits) is torch.Tensor for logits in kept] == [False, False, False, True]


def test_no_optimizer_is_hooked():
    class Mine(torch.optim.Optimizer):
        def step(self, module):
            return module

    _, model, _ = pair()
    own_loss(model(IDS), LABELS).backward()
    assert Mine(model.parameters(), {}).step(model) is model


@pytest.mark.parametrize(
    "loss", [lambda z: own_loss(z, LABELS), lambda z: (z.softmax(-1) * z).sum(-1).mean()]
)
def test_backward_frees_the_inputs_without_the_garbage_collector(loss):
    _, model, _ = pair()
    loss(model(IDS))  # First uses import modules, which keeps frames alive.
    gc.disable()
    try:
        logits = model(IDS)
        saved_head = weakref.ref(logits.lazy_storage.node.saved_head)
        result = loss(logits[:, :] * 2)
        del logits
        result.backward()
        assert saved_head() is None
    finally:
        gc.enable()


def test_distillation_by_hand_makes_no_tensor_as_large_as_the_logits():
    ids = torch.randint(500, (4, 64))
    largest = []
    for fixed in (False, True):
        student, teacher = TinyLM(vocab=500), TinyLM(vocab=500)
        for model in (student, teacher) if fixed else ():
            fix(model, chunk=8)
        with Meter() as meter:
            with torch.no_grad():
                teacher_probs = F.softmax(teacher(ids) / 2, dim=-1)
            logits = student(ids)
            terms = F.kl_div(F.log_softmax(logits / 2, dim=-1), teacher_probs, reduction="none")
            entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
            ((terms * (ids > 9).unsqueeze(-1)).sum() + own_loss(logits, ids) + entropy).backward()
        largest.append(meter.largest)
    assert largest == [4 * 64 * 500, 8 * 500]


def test_logits_of_one_chunk_are_simply_computed():
    unpatched, model, report = pair()
    logits = model(IDS[:1, :4])
    assert type(logits) is torch.Tensor
    assert torch.equal(logits, unpatched(IDS[:1, :4]))
    assert statuses(report) == {"not_needed"}
    own_loss(model(IDS), LABELS).backward()
    assert statuses(report) == {"fixed"}
    assert all(grad is not None for grad in grads(model))


@pytest.mark.parametrize(
    ("hidden", "dtype", "deferred"), [(16, torch.float32, True), (1024, torch.bfloat16, False)]
)
def test_by_default_it_is_skipped_where_chunks_would_raise_the_peak(hidden, dtype, deferred):
    model = torch.nn.Sequential(torch.nn.Linear(hidden, 50_000, dtype=dtype))
    report = fixkit.apply(model, {"loss": {"head": "0"}})
    logits = model(torch.zeros(260, hidden, dtype=dtype))
    assert (type(logits) is not torch.Tensor) == deferred
    assert statuses(report) == {"not_needed"}


def test_the_syncs_with_the_device_do_not_grow_with_the_number_of_chunks():
    def syncs(chunk):
        student, teacher = TinyLM(), TinyLM()
        for model in (student, teacher):
            fix(model, chunk)
        with Meter() as meter:
            logits, teacher_probs = student(IDS), teacher(IDS).detach().softmax(-1)
            divergence = F.kl_div(logits.log_softmax(-1), teacher_probs, reduction="sum")
            (own_loss(logits, LABELS) + divergence + logits.logsumexp(-1).sum()).backward()
        return meter.syncs

    assert syncs(1) == syncs(20) > 0


def test_a_few_values_kept_for_logging_do_not_keep_the_weight():
    _, model, _ = pair()
    logits = model(IDS).detach()
    kept = [logits[torch.arange(3), torch.tensor([6, 2, 4])], logits[..., :2].clone()]
    assert [type(tensor) for tensor in kept] == [torch.Tensor, torch.Tensor]


def test_logits_equal_the_entries_that_were_picked_from_them():
    """Tokens round differently in a short last chunk, or alone, unless the matmul has one shape."""
    torch.manual_seed(0)
    model = TinyLM(hidden=256, vocab=4000)
    fix(model, chunk=128)
    logits = model(torch.randint(4000, (128 * 3 + 5,))).detach()
    values, indices = logits.topk(5)
    labels = indices[:, -1].masked_fill(torch.arange(len(logits)) < 190, -100)
    filtered = logits.masked_fill(logits < values[:, -1:], -torch.inf)
    assert F.cross_entropy(filtered, labels).isfinite()
    assert (logits[1:] == values[1:, :1]).any(-1).all()
    assert all((logits[token] >= values[token, -1]).sum() == 5 for token in range(20))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_logits_made_in_an_optimizer_s_closure_have_their_old_value(by_keyword):
    def step(model):
        kept = []

        def closure():
            kept.append(model(IDS))
            own_loss(kept[0], LABELS).backward()

        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        return kept[0].tolist()

    assert_close(*map(step, pair()[:2]))
