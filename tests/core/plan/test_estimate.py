import dataclasses

import pytest
import torch
import torch.nn.functional as F

import fixkit
from fixkit.commands.plan.estimate import nbytes, optimizer_state_bytes
from fixkit.commands.plan.options import GIB, Fixes, Setup, parse_size
from fixkit.commands.plan.suggestions import find_suggestions
from fixkit.commands.plan.trace import Step, trace, trace_blocks
from tests.core.plan import support
from tests.core.plan.support import Model

CHUNKED = Fixes(chunked=True, chunk_tokens=64)
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "sgd-momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


@pytest.fixture(scope="module")
def estimator():
    return support.estimator()


def setup_of(**changes):
    return Setup(**{"model": "x", "batch": 4, "length": 128, "precision": "fp32", **changes})


def train(setup):
    model = Model(setup.checkpointing)
    teacher = Model().eval() if setup.teacher else None
    for each in filter(None, (model, teacher)) if setup.fixes.chunked else ():
        fixkit.apply(each, {"loss": {"chunk_tokens": setup.fixes.chunk_tokens}, "report": False})
    optimizer = OPTIMIZERS[setup.optimizer](model.parameters())
    ids = torch.randint(support.VOCABULARY, (setup.batch, setup.length))

    def loss():
        output = model(ids, ids)
        if teacher is None:
            return output.loss
        with torch.no_grad():
            teacher_logits = teacher(ids, ids).logits
        teacher_probs = F.softmax(teacher_logits / 2, -1)
        log_probs = F.log_softmax(output.logits / 2, -1)
        mask = (ids >= 0).unsqueeze(-1)
        terms = F.kl_div(log_probs, teacher_probs, reduction="none")
        return output.loss + (terms * mask).sum() / mask.sum()

    for _ in range(2):
        for _ in range(setup.accumulation):
            loss().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fixes": CHUNKED},
        {"fixes": CHUNKED, "checkpointing": True},
        {"fixes": CHUNKED, "accumulation": 2, "optimizer": "sgd"},
        {"batch": 1, "length": 8},
        {"batch": 1, "length": 8, "optimizer": "sgd-momentum"},
        {"teacher": "y"},
        {"teacher": "y", "fixes": CHUNKED},
    ],
    ids=str,
)
def test_the_estimate_is_close_to_what_the_allocator_records(estimator, changes):
    setup = setup_of(device="cpu", **changes)
    measured = support.allocated_peak(lambda: train(setup))
    assert estimator.estimate(setup).peak == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_repeating_a_block_gives_the_trace_of_every_block(checkpointing):
    step = Step(batch=2, length=16, autocast=torch.bfloat16)
    model = Model(checkpointing)
    short, whole = (trace_blocks(model, step, None, every=every) for every in (False, True))
    assert short.live.max(0).tolist() == whole.live.max(0).tolist()
    assert short.live.sum(1).max() == whole.live.sum(1).max()


def test_blocks_that_are_called_twice_are_all_traced():
    class Twice(Model):
        def forward(self, input_ids, labels, attention_mask):
            first = super().forward(input_ids, labels)
            first.loss = first.loss + super().forward(input_ids, labels).loss
            return first

    step = Step(batch=1, length=16)
    whole = trace_blocks(Twice(), step, None, every=True)
    assert trace(Twice(), step).live.tolist() == whole.live.tolist()


def test_a_trace_leaves_the_model_the_generator_and_torch_alone():
    model, attention = Model(), F.scaled_dot_product_attention
    before = torch.get_rng_state(), {k: v.clone() for k, v in model.state_dict().items()}
    trace(model, Step(batch=1, length=8, trainable=torch.bfloat16))
    torch.testing.assert_close((torch.get_rng_state(), model.state_dict()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert F.scaled_dot_product_attention is attention


def test_attention_on_cuda_keeps_no_scores_even_with_dropout():
    model = Model()
    for block in model.blocks:
        block.dropout = 0.1

    def growth(device):
        peaks = [
            trace(model, Step(batch=1, length=n, device=device)).live[:, 1].max()
            for n in (4000, 8000)
        ]
        return peaks[1] / peaks[0]

    assert growth("cuda") < 2.1 < 3.5 < growth("cpu")  # With the length, or with its square.


def test_ddp_adds_buckets_and_fsdp_divides_the_state(estimator):
    one, ddp, fsdp = (
        estimator.estimate(setup_of(**changes))
        for changes in ({}, {"devices": 4}, {"devices": 4, "sharding": "fsdp"})
    )
    assert ddp.peak == one.peak + one.gradients
    for part in ("weights", "gradients", "optimizer_state"):
        assert getattr(fsdp, part) == getattr(one, part) // 4
    assert (fsdp.activations, fsdp.logits) == (one.activations, one.logits)
    assert one.peak - 3 * one.weights < fsdp.peak < one.peak


def test_the_precision_settings_count(estimator):
    def estimate(precision, **fixes):
        return estimator.estimate(setup_of(precision=precision, fixes=Fixes(**fixes)))

    full, half = estimate("fp32"), estimate("bf16-true")
    assert (full.weights, full.optimizer_state) == (2 * half.weights, 4 * half.weights)
    assert estimate("fp16-true").weights == half.weights
    assert estimate("fp16-true", upcast=True).weights == full.weights
    assert estimate("bf16-true", bf16_updates="fp32").optimizer_state == full.optimizer_state
    assert estimate("bf16-true", bf16_updates="stochastic").weights == half.weights
    packed = estimate("fp32", optimizer_state="8bit").optimizer_state
    assert packed == pytest.approx(full.optimizer_state / 4, rel=0.05)


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="It came with torch 2.5.")
def test_the_state_of_adafactor_is_torchs():
    parameters = list(support.Block().parameters())
    optimizer = torch.optim.Adafactor(parameters)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    held = [t for entry in optimizer.state.values() for key, t in entry.items() if key != "step"]
    assert optimizer_state_bytes("adafactor", parameters) == nbytes(held)


def test_the_suggestion_is_the_largest_batch_that_fits(estimator):
    setup = setup_of(batch=64, length=512, checkpointing=True, fixes=Fixes(chunk_tokens=64))
    memory = estimator.estimate(dataclasses.replace(setup, batch=16, accumulation=4)).total
    suggestions = find_suggestions(estimator, dataclasses.replace(setup, memory=memory))
    assert [suggestion.changes for suggestion in suggestions] == [
        ["Turn the loss fix on (loss: true)"],
        ["Smaller batches, accumulated (--batch 16 --accumulation 4)"],
    ]
    assert suggestions[1].total == memory


def test_a_shorter_length_is_the_last_resort_and_there_may_be_none(estimator):
    setup = setup_of(batch=1, length=2**19, precision="bf16-true", fixes=CHUNKED, memory=GIB)
    (suggestion,) = find_suggestions(estimator, setup)
    assert "--length" in suggestion.changes[-1]
    assert suggestion.total <= GIB
    assert find_suggestions(estimator, dataclasses.replace(setup, memory=1000)) == []


@pytest.mark.parametrize("text", ["24", "24GB", " 24 gib", "24G", "24576MiB", "24.0"])
def test_sizes_as_people_write_them(text):
    assert parse_size(text) == 24 * GIB


@pytest.mark.parametrize("text", ["", "0", "-1", "lots", "24 kg", "1e9", "nan"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(fixkit.FixkitError, match="as in 80GB"):
        parse_size(text)


@pytest.mark.parametrize(
    "changes", [{"batch": 0}, {"length": 10**12}, {"lora": -1}, {"precision": "bf16"}], ids=str
)
def test_a_bad_option_is_named(changes):
    with pytest.raises(fixkit.FixkitError, match=f"--{next(iter(changes))} is"):
        setup_of(**changes)
