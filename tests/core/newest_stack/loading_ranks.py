"""Loads sharded models on two gloo ranks.

`materialize` does what Lightning and Composer do. FSDP1 runs on the CPU with no shim, given
`device_id="cpu"`.
"""

import contextlib
import datetime
import functools
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fixkit
from fixkit import FixkitError, load_weights
from fixkit.common import checkpoint
from fixkit.fixes.init.plugin import fixkit_watch_imports
from tests.cases import Cases
from tests.core.init.models import (
    IDS,
    LOADED,
    OVERWRITE,
    TIE,
    Forgetful,
    Rotary,
    message,
    rows,
    run_init,
    without,
)

case = Cases()


class Block(nn.Module):
    """Has a parameter with one row, so that one rank's shard of it is empty."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 6), nn.Linear(6, 8)
        self.norm, self.gate = nn.LayerNorm(8), nn.Linear(8, 1)

    def forward(self, hidden):
        return self.norm(self.down(self.up(hidden).tanh())) * self.gate(hidden)


class Net(nn.Module):
    """Its vocabulary of 11 does not divide by two."""

    def __init__(self, tied=True):
        super().__init__()
        self.tied = tied
        self.embed, self.rotary = nn.Embedding(11, 8), Rotary(8, base=500.0)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.blocks(self.rotary(self.embed(ids))))


def normal(tied=True, seed=0):
    torch.manual_seed(seed)
    model = Net(tied)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return model


def on_meta(tied=True):
    torch.manual_seed(100 + distributed.get_rank())
    with torch.device("meta"):
        return Net(tied)


def saved(model, name="model.safetensors"):
    path = Path(f"{distributed.get_rank()}-{name}")
    save_model(model, path) if name.endswith("tensors") else torch.save(model.state_dict(), path)
    return path


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])


def reset(module):
    getattr(module, "reset_parameters", lambda: None)()


def nothing(module):
    pass


def shard(model, layout, initialiser=reset):
    if "checkpointed" in layout:
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    if "fsdp1" in layout:
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            use_orig_params="flat" not in layout,
            param_init_fn=functools.partial(materialize_one, initialiser=initialiser),
            device_id=torch.device("cpu"),
        )
    options = {"mesh": mesh(2, 1) if "hsdp" in layout else mesh(2)}
    if "columns" in layout:
        options["shard_placement_fn"] = lambda p: Shard(1) if p.ndim == 2 else None
    if "tp" in layout:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, mesh(1, 2)["b"], plan)
        options = {"mesh": mesh(1, 2)["a"]}
    for module in [*model.blocks, model] if layout != "tp" else []:
        fully_shard(module, **options)
    return model


def materialize_one(module, initialiser):
    if any(t.is_meta for t in (*module.parameters(False), *module.buffers(False))):
        module.to_empty(device="cpu", recurse=False)
        initialiser(module)


def materialize(model, initialiser=reset):
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        model.to_empty(device="cpu")
        for module in model.modules():
            initialiser(module)


def start(
    model, layout, config=None, initialiser=reset, between=nothing, resume=nothing, mode="fix"
):
    """Go through an adapter's calls. FSDP2 shards before the first call unless it is `late`."""
    session = fixkit.Session({"init": config or {}, "health": False, "mode": mode})
    facts = {"sharding": "fsdp", "training": True, "rank": distributed.get_rank()}
    late = "fsdp1" in layout or "late" in layout
    if not late and layout:
        shard(model, layout)
    for _ in range(2):
        session.fix(session.describe(model, materializes=True, **facts), "init")
    between(model)
    if late:
        model = shard(model, layout, initialiser)
    for module in model.modules() if "late" in layout else ():
        materialize_one(module, initialiser)
    materialize(model, initialiser)
    session.fix(session.describe(model, wrapped=True, **facts), "init")
    resume(model)
    session.fix(session.describe(model, wrapped=True, **facts), "init")
    session.watch_steps(session.describe(model, wrapped=True, **facts))
    assert not any("to_empty" in vars(module) for module in model.modules())
    return model, session.report.findings


def assert_trains_as(model, reference):
    """Compare logits before and after a step, which shows a broken tie or a stale shard."""
    logits = []
    for one in (model, reference):
        logits.append(one(IDS))
        logits[-1].square().mean().backward()
        torch.optim.SGD(one.parameters(), lr=0.1, foreach=False).step()
    assert_close(*logits)
    assert_close(model(IDS), reference(IDS))


@contextlib.contextmanager
def under_fixkit_run():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_state_dict", "to_empty"):
            patch.setattr(nn.Module, name, getattr(nn.Module, name))
        fixkit_watch_imports()["torch"](torch)
        yield


def in_float64_under_tp(function):
    """Tensor parallelism sums in another order. After a step, fp32 shows that on some CPUs."""

    @functools.wraps(function)
    def run(layout, *arguments):
        torch.set_default_dtype(torch.float64 if "tp" in layout else torch.float32)
        try:
            function(layout, *arguments)
        finally:
            torch.set_default_dtype(torch.float32)

    return run


FSDP2 = ["fsdp2", "fsdp2 checkpointed", "hsdp", "fsdp2 columns", "tp", "fsdp2 tp"]
FSDP1 = ["fsdp1", "fsdp1 flat checkpointed"]
FLOWS = ["fsdp2", "fsdp2 late", "fsdp1", "fsdp1 flat"]


@case(*[(layout, "meta") for layout in FSDP2], *[(layout, "memory") for layout in FSDP2 + FSDP1])
@in_float64_under_tp
def load_weights_fills(layout, state):
    for tied, name in ((True, "model.safetensors"), (False, "model.pt")):
        reference = normal(tied)
        model = shard(on_meta(tied) if state == "meta" else normal(tied, seed=1), layout)
        if state == "memory":
            model.rotary.inv_freq.fill_(77)
            with torch.no_grad():
                model(IDS)  # The root stays gathered.
        assert not rows(load_weights(model, saved(reference, name)), "warning")
        assert_trains_as(model, reference)


@case("fsdp2", "fsdp1 flat")
def a_rank_reads_its_share(layout):
    reference, read, original = normal(), [], checkpoint._copy_from_safetensors
    model = shard(on_meta() if layout == "fsdp2" else normal(seed=1), layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            checkpoint, original.__name__, lambda *a: (read.append(a[3].numel()), original(*a))
        )
        load_weights(model, saved(reference))
    total = torch.tensor(sum(read))
    distributed.all_reduce(total)
    assert total == sum(parameter.numel() for parameter in reference.parameters())
    assert sum(read) < 0.6 * total


@case("hsdp", "fsdp1 flat")
def names_casts_and_new_tensors(layout):
    reference = normal().bfloat16()
    state = {f"module.{k}": v for k, v in reference.state_dict().items() if ".1.up." not in k}
    model = shard(normal(seed=distributed.get_rank()), layout)
    torch.manual_seed(distributed.get_rank())
    findings = load_weights(model, state, initialize="*.up.*")
    assert "bfloat16 to float32" in message(findings, "fixed", *LOADED)
    expected = Net()
    torch.manual_seed(0)
    load_weights(expected, state, initialize="*.up.*")
    assert_trains_as(model, expected)


@case()
def a_tie_across_units_is_named():
    reference, model = normal(), on_meta()
    model.head.weight = nn.Parameter(torch.empty_like(model.head.weight))
    for module in (model.embed, model.head, model):
        fully_shard(module, mesh=mesh(2))
    findings = load_weights(model, saved(reference))
    assert rows(findings, "warning") == [("init.repair", f"tie sharded: {TIE}")]
    assert_close(model(IDS), reference(IDS))


@case()
def a_tie_that_tensor_parallelism_broke_is_restored():
    reference, model = normal(), on_meta()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh(2), plan)
    assert model.head.weight is not model.embed.weight
    load_weights(model, saved(reference))
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.head.weight.full_tensor(), reference.head.weight)


@case(*FLOWS)
def init_weights_are_loaded(layout):
    for tied, initialiser in ((True, nothing), (False, reset)):
        reference, model = normal(tied), on_meta(tied)
        if tied and layout != "fsdp2":  # As accelerate's init_empty_weights leaves it.
            model.head.weight = nn.Parameter(torch.empty_like(model.head.weight))
        model, findings = start(model, layout, {"weights": saved(reference)}, initialiser)
        assert not rows(findings, "warning"), findings
        assert_trains_as(model, reference)


@case("fsdp2 late", "fsdp1 flat")
def tokens_added_on_meta_get_the_mean(layout):
    def grow(model):
        old = model.embed.weight.detach()
        old = old.float() if old.is_meta else old
        new = nn.Parameter(torch.cat([old, old.mean(0).expand(14, -1)]))
        model.embed.weight = model.head.weight = new

    reference = normal()
    model, _ = start(on_meta(), layout, {"weights": saved(reference)}, between=grow)
    grow(reference)
    assert_trains_as(model, reference)


@case(*[(layout, who) for layout in FLOWS for who in ("all", "first")])
def the_scripts_load_takes_effect(layout, who):
    for absent in ((), ("blocks.1.norm.bias",)):
        reference, model = normal(), on_meta()
        state = without(reference.state_dict(), *absent)
        with under_fixkit_run():
            if who == "all" or distributed.get_rank() == 0:
                model.load_state_dict(state, strict=not absent)
            model, findings = start(model, layout)
        if absent:
            nn.init.zeros_(reference.blocks[1].norm.bias)
        assert not rows(findings, "warning"), findings
        assert_trains_as(model, reference)


@case("all", "first", "shards", "emptied", "assign")
def the_scripts_load_after_sharding_takes_effect(how):
    reference, model = normal(), shard(on_meta(), "fsdp2")
    state = (shard(normal(), "fsdp2") if how == "shards" else reference).state_dict()
    with under_fixkit_run():
        if how == "emptied":
            model.to_empty(device="cpu")
        if how != "first" or distributed.get_rank() == 0:
            model.load_state_dict(state, assign=how == "assign")
        model, findings = start(model, "")
    assert not rows(findings, "warning"), findings
    assert_trains_as(model, reference)


@case()
def torchs_own_load_into_shards_survives():
    reference, model = normal(), shard(on_meta(), "fsdp2")
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, normal().state_dict(), options=options)
    model, findings = start(model, "")
    assert not rows(findings, "warning"), findings
    assert_trains_as(model, reference)


@case("fsdp2", "fsdp1")
def a_buffer_that_nothing_can_compute_is_named(layout):
    model = on_meta()
    with torch.device("meta"):
        model.extra = Forgetful()
    weights = {**normal().state_dict(), "extra.weight": torch.ones(4)}
    _, findings = start(model, layout, {"weights": weights})
    assert rows(findings, "warning") == [("init.repair", "buffers unknown: extra.table")]


@case()
def a_name_that_torch_has_moved_is_reported():
    model = shard(normal(), "fsdp1")
    del model._handle.flat_param._shard_param_infos
    assert rows(run_init(model), "not_needed") == [("init", "")]
    with pytest.raises(FixkitError, match="FSDP has changed"):
        run_init(model, {"init": {"weights": normal().state_dict()}})


@case(*FLOWS)
def an_initialiser_that_does_nothing_stops(layout):
    with pytest.raises(FixkitError, match=r"not loaded.*Nothing has written.*embed\.weight"):
        start(on_meta(), layout, initialiser=nothing)


@case(*FLOWS)
def a_load_that_did_nothing_stops(layout):
    model = on_meta()
    if distributed.get_rank() == 0:
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("default")
            assert "All keys matched" in str(model.load_state_dict(normal().state_dict()))
    with pytest.raises(FixkitError, match=r"not loaded.*load_state_dict met embed\.weight"):
        start(model, layout)


@case(*[(layout, mode) for layout in ("fsdp2", "fsdp1") for mode in ("exact", "observe")])
def the_safe_modes_leave_the_initialisers_weights(layout, mode):
    """Without fixkit this run works, from scratch. `to_empty` leaves the table undefined."""

    def initialiser(module):
        reset(module)
        if isinstance(module, Rotary):
            module.inv_freq.fill_(0.5)

    def loaded():
        model = on_meta(tied=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.load_state_dict(normal(tied=False).state_dict())
        return model

    unpatched = shard(loaded(), layout, initialiser)
    materialize(unpatched, initialiser)
    with under_fixkit_run(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIXKIT_MODE", mode)
        model, findings = start(loaded(), layout, initialiser=initialiser, mode=mode)
    assert rows(findings, "warning") == [("init.load_into_meta", "arrival")], findings
    assert not rows(findings, "fixed")
    assert torch.equal(model(IDS), unpatched(IDS))


@case(*FLOWS)
def training_from_scratch_raises_no_alarm(layout):
    def all_but_norms(module):
        if not isinstance(module, nn.LayerNorm):
            reset(module)

    model, findings = start(on_meta(), layout, initialiser=all_but_norms)
    assert not rows(findings, "warning"), findings
    assert any(
        topic.startswith("initialiser skipped: blocks.0.norm.weight")
        for _, topic in rows(findings, "fixed")
    )
    assert torch.equal(model.rotary.inv_freq, Net().rotary.inv_freq)
    assert len(list(model.parameters())) == (3 if "flat" in layout else 17)
    assert model(IDS).std() > 0


@case(*[(layout, weights) for layout in ("fsdp2", "fsdp1 flat") for weights in (False, True)])
def resumed_weights_stay(layout, weights):
    trained, model = normal(seed=5), on_meta()
    state = shard(normal(seed=5), layout).state_dict()
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        model.load_state_dict(normal().state_dict())
    config = {"weights": saved(normal())} if weights else {}
    model, findings = start(
        model, layout, config, nothing, resume=lambda model: model.load_state_dict(state)
    )
    assert not rows(findings, "warning"), findings
    assert_trains_as(model, trained)


@case("fsdp2", "fsdp1 flat", "fsdp2 columns", "hsdp", "fsdp2 tp")
@in_float64_under_tp
def a_reloaded_result_keeps_its_weights(layout):
    config = {"weights": saved(normal(), f"first-{layout}.pt")}
    start(on_meta(), layout, config)
    result, right = normal(), normal()
    for model in (result, right):
        model.blocks[1].down.weight.data[-1] += 0.01  # In the last rank's shard.
    result, findings = start(shard(result, layout), "", config)
    assert rows(findings, "warning") == [OVERWRITE]
    assert_trains_as(result, right)


@case("fsdp2", "fsdp1 flat")
def each_trial_is_loaded(layout):
    config = {"weights": saved(normal(), f"sweep-{layout}.pt")}
    for seed in (1, 2, 2, 0):
        model, findings = start(shard(normal(seed=seed), layout), "", config)
        assert not rows(findings, "warning"), findings
        assert_trains_as(model, normal())


@case()
def ranks_decide_alike_after_one_has_loaded_alone():
    config = {"weights": saved(normal(), "alone.pt")}
    if distributed.get_rank() == 1:
        run_init(on_meta(), {"init": config})
    result, right = normal(), normal()
    for model in (result, right):
        model.embed.weight.data += 0.01
    result, findings = start(shard(result, "fsdp2"), "", config)
    assert rows(findings, "warning") == [OVERWRITE]
    assert_trains_as(result, right)


@case(*[(layout, overwrite) for layout in ("fsdp2", "fsdp1") for overwrite in (False, True)])
def overwrite_settles_it(layout, overwrite):
    config = {"weights": saved(normal()), "overwrite": overwrite}
    assert_trains_as(start(on_meta(), layout, config)[0], normal())
    model, findings = start(shard(normal(seed=3), layout), "", config)
    assert not rows(findings, "warning"), findings
    assert overwrite or OVERWRITE in rows(findings, "not_needed")
    assert_trains_as(model, normal(seed=0 if overwrite else 3))


class Pair(nn.Module):
    def __init__(self, student):
        super().__init__()
        self.teacher, self.student = normal(seed=7), student

    @property
    def blocks(self):
        return [*self.teacher.blocks, *self.student.blocks]

    def forward(self, ids):
        return torch.stack([self.teacher(ids), self.student(ids)])


@case(*[(layout, state) for layout in FLOWS for state in ("meta", "memory")])
def only_the_named_module_is_loaded(layout, state):
    """Under FSDP1 the root's flat parameter holds both embeddings."""
    config = {"weights": saved(normal(), f"{layout}-{state}.pt"), "module": "student"}
    if state == "meta":
        model, findings = start(Pair(on_meta()), layout, config)
    else:
        model, findings = start(shard(Pair(normal(seed=1)), layout), "", config)
    assert not rows(findings, "warning"), findings
    assert_trains_as(model, Pair(normal()))


@case()
def a_second_student_beside_the_same_teacher_is_loaded():
    config = {"weights": saved(normal(), "student.pt")}
    teacher = normal(seed=7).requires_grad_(False)
    for _ in range(2):
        both = nn.ModuleDict({"student": shard(on_meta(), "fsdp2"), "teacher": teacher})
        start(both, "", config)
        assert_close(teacher(IDS), normal(seed=7)(IDS))
        assert_trains_as(both.student, normal())


@case(*[(call, fault) for call in ("function", "hook") for fault in ("missing", "cut", "late")])
def one_ranks_fault_ends_both(call, fault):
    path, original = saved(normal()), checkpoint._copy_from_safetensors

    def cut():
        path.write_bytes(path.read_bytes()[:-200])

    with pytest.MonkeyPatch.context() as patch:
        if distributed.get_rank() == 1 and fault == "late":
            patch.setattr(
                checkpoint, original.__name__, lambda *a: (path.write_bytes(b""), original(*a))
            )
        elif distributed.get_rank() == 1:
            path.unlink() if fault == "missing" else cut()
        cause = "No such file" if fault == "missing" else "truncated or damaged"
        model = shard(on_meta(), "fsdp2")
        with pytest.raises(FixkitError, match=rf"1-model\.safetensors.*{cause}"):
            start(model, "", {"weights": path}) if call == "hook" else load_weights(model, path)


@case()
def one_rank_may_load_an_unsharded_model_alone():
    if distributed.get_rank() == 1:
        reference, model = normal(), on_meta()
        session = fixkit.Session({"init": {"weights": saved(reference)}})
        session.fix(session.describe(model, sharding="fsdp", rank=1), "init")
        assert_close(model(IDS), reference(IDS))


@case()
def a_rank_that_fsdp_will_fill_stays_on_meta():
    reference, rank = normal(), distributed.get_rank()
    model = on_meta() if rank else normal(seed=1)
    session = fixkit.Session({"init": {"weights": saved(reference)}})
    for waits in (True, False):
        session.fix(session.describe(model, sharding="fsdp", rank=rank, materializes=waits), "init")
    assert model.embed.weight.is_meta if rank else torch.equal(model(IDS), reference(IDS))


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    case.run()
