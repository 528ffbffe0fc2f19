"""A plain loop with every fix: its weights, and how often it waits for the device."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import fixkit
from tests.device import monitor
from tests.device.loop import (
    CHUNKED,
    VOCAB,
    Model,
    assert_syncs,
    batch,
    mean_loss,
    outcomes,
    train,
    watch,
    weights_of,
)
from tests.device.simulator import DEVICE, NAME, OTHER_DEVICE

NOT_CHUNKED = {"report": False}


def with_class_weights(logits, labels):
    weight = torch.arange(1.0, VOCAB + 1, device=labels.device)
    return mean_loss(logits, labels, weight=weight)


def divided_sum(logits, labels):
    return mean_loss(logits, labels, reduction="sum") / labels.ne(-100).sum()


def masked_mean(logits, labels):
    mask = labels.flatten().ne(-100)
    return (mean_loss(logits, labels, reduction="none") * mask).sum() / mask.sum()


# With the most syncs that each may take in chunks. A count on the device is one more value to read.
LOSSES = {
    "mean": (mean_loss, 1),
    "smoothed": (functools.partial(mean_loss, label_smoothing=0.1), 1),
    "class weights": (with_class_weights, 1),
    "nll": (lambda z, y: 0 + F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()).mean(), 1),
    "divided sum": (divided_sum, 2),
    "masked mean": (masked_mean, 2),
}


@pytest.mark.parametrize("config", [CHUNKED, NOT_CHUNKED], ids=["chunked", "not chunked"])
@pytest.mark.parametrize(("loss", "most"), LOSSES.values(), ids=LOSSES)
def test_accumulation_gives_the_weights_of_one_batch_with_few_syncs(loss, most, config):
    with monitor.as_on_mps():
        ours = train(Model().to(OTHER_DEVICE), loss, config)
    torch.testing.assert_close(ours.weights, train(Model(), loss, None).weights)
    assert_syncs(ours.syncs, most if config is CHUNKED else 1)
    assert ("loss", "loss.weigh_by_tokens") in outcomes(ours.report, "fixed")
    assert (("loss", "loss.chunk_tokens") in outcomes(ours.report, "fixed")) == (config is CHUNKED)
    assert not outcomes(ours.report, "warning")


@pytest.mark.parametrize("config", [CHUNKED, NOT_CHUNKED], ids=["chunked", "not chunked"])
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.bfloat16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
)
def test_half_precision_and_its_monitors(weights, autocast, config):
    with monitor.as_on_mps():
        ours = train(Model().to(DEVICE, weights), config=config, autocast=autocast)
    unpatched = train(Model().to(DEVICE, weights), config=None, autocast=autocast)
    exact = train(Model().to(weights).float(), config=None)

    def error(run):
        return sum((run.weights[name] - value).norm() for name, value in exact.weights.items())

    assert error(ours) < 1.5 * error(unpatched)
    assert_syncs(ours.syncs, 1)
    assert not outcomes(ours.report, "warning")


def test_fp16_weights_train_under_a_scaler():
    def run(model, fixed):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler(NAME, 64)
        if fixed:
            watch(model, optimizer, scaler=True, autocast=torch.float16)
        ids, labels = batch(0)
        with torch.autocast(NAME, torch.float16):
            loss = mean_loss(model(ids), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return weights_of(model)

    with pytest.raises(ValueError, match="unscale FP16"):
        run(Model().half().to(DEVICE), False)
    ours, in_fp32 = (
        run(Model().half().to(DEVICE), True),
        run(Model().half().float().to(DEVICE), False),
    )
    torch.testing.assert_close(ours, in_fp32, rtol=0, atol=1e-4)


def test_lost_bf16_updates_are_measured_on_mps():
    model = Model().to(DEVICE, torch.bfloat16)
    with monitor.as_on_mps():
        ours = train(model, updates=3, make=functools.partial(torch.optim.SGD, lr=1e-5))
    assert ("precision", "precision.bf16_updates") in outcomes(ours.report, "warning")


def test_weights_that_turn_nan_late_still_stop_the_run():
    model, passes = Model().to(DEVICE), []

    def loss(logits, labels):
        passes.append(None)
        return mean_loss(logits, labels) * (torch.nan if len(passes) == 14 else 1)

    with pytest.raises(fixkit.FixkitError, match="cannot recover"):
        train(model, loss, updates=20)
    assert len(passes) == 20


def test_a_label_out_of_range_is_named_before_a_kernel_reads_it():
    with pytest.raises(fixkit.FixkitError, match="out of range"):
        train(Model().to(DEVICE), lambda logits, labels: mean_loss(logits, labels.abs()))


def distillation(logits, teacher, labels):
    terms = F.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="none")
    return (terms * labels.ne(-100)[..., None]).sum()


def log_probs(logits, teacher, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return (picked * labels.ne(-100)).sum(1).sigmoid().sum()


def entropy(logits, teacher, labels):
    return (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


@pytest.mark.parametrize("loss", [distillation, log_probs, entropy])
def test_other_losses_on_deferred_logits(loss):
    def gradients(fixed):
        model, teacher = Model().to(DEVICE), Model(8).to(DEVICE).requires_grad_(False)
        reports = [fixkit.apply(one, CHUNKED) for one in (model, teacher) if fixed]
        ids, labels = batch(1)
        with monitor.as_on_mps(), monitor.counting_syncs() as syncs:
            loss(model(ids), teacher(ids), labels).backward()
        assert len(syncs) <= 1, syncs
        assert all(("loss", "loss.chunk_tokens") in outcomes(r, "fixed") for r in reports[:1])
        return [parameter.grad.cpu() for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("width", [4, 16, 64])
@pytest.mark.parametrize("parts", [1, 3])
def test_each_way_to_a_bf16_heads_gradients(width, parts):
    def gradient(device, dtype, fixed):
        model = Model(width).bfloat16().to(device, dtype)
        if fixed:
            fixkit.apply(model, {"loss": {"chunk_tokens": 4}, "report": False})
        ids, labels = batch(1, device)
        with monitor.as_on_mps(), monitor.counting_syncs() as syncs:
            logits, size = model(ids), len(ids) // parts
            spans = [slice(start, start + size) for start in range(0, len(ids), size)]
            sum(mean_loss(logits[span], labels[span]) for span in spans).backward()
        # Each reads its labels, and each later one finds which of its logits are stored already.
        assert len(syncs) <= 2 * parts - 1, syncs
        return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])

    exact = gradient("cpu", torch.float32, False)
    ours, plain = (gradient(DEVICE, torch.bfloat16, fixed) for fixed in (True, False))
    assert (ours - exact).norm() < 1.5 * (plain - exact).norm()


def test_a_head_on_another_device_than_the_labels():
    def gradient(fixed):
        model, (ids, labels) = Model().to(DEVICE), batch(1)
        model.head.to(OTHER_DEVICE)
        report = fixkit.apply(model, CHUNKED) if fixed else None
        logits = model.head(model.embed(ids).to(OTHER_DEVICE)).to(DEVICE)
        with monitor.counting_syncs() as syncs:
            mean_loss(logits, labels).backward()
        assert len(syncs) == fixed, syncs
        assert not fixed or ("loss", "loss.chunk_tokens") in outcomes(report, "fixed")
        return [parameter.grad.cpu() for parameter in model.parameters()]

    torch.testing.assert_close(gradient(True), gradient(False))


def test_logits_that_are_needed_in_full():
    def gradient(fixed):
        model = Model().to(DEVICE)
        if fixed:
            fixkit.apply(model, CHUNKED)
        model(batch(0)[0]).cumsum(1).sort(-1).values[..., 0].sum().backward()
        return model.head.weight.grad.cpu()

    torch.testing.assert_close(gradient(True), gradient(False))


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_log_probs", "linear_kl_div"])
def test_the_loss_functions(name):
    def gradients(device):
        model, teacher = Model().to(device), Model(8).to(device)
        ids, labels = batch(1, device)
        arguments, options = [labels], {"chunk_tokens": 8}
        if name == "linear_kl_div":
            arguments, options["mask"] = [teacher.embed(ids), teacher.head.weight], labels.ne(-100)
        with monitor.as_on_mps(), monitor.counting_syncs() as syncs:
            loss = getattr(fixkit, name)(model.embed(ids), model.head.weight, *arguments, **options)
            loss.sum().backward()
        assert len(syncs) <= 1, syncs
        return model.embed.weight.grad.cpu(), model.head.weight.grad.cpu()

    torch.testing.assert_close(gradients(OTHER_DEVICE), gradients("cpu"))


@pytest.mark.parametrize("default", [contextlib.nullcontext, lambda: torch.device(DEVICE)])
def test_a_meta_model_is_loaded_onto_the_device(default):
    saved = weights_of(Model())
    with torch.device("meta"):
        model = Model()
    with monitor.as_on_mps(), default():
        fixkit.load_weights(model, saved, device=DEVICE)
        ours = train(model, updates=2)
    torch.testing.assert_close(ours.weights, train(Model(), config=None, updates=2).weights)
