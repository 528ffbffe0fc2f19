"""A model that a Collator has run to test its padding or packing trains as if it had not."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fixkit
from fixkit.testing import samples
from tests.core.loss.support import Meter

IDS = torch.arange(4, 20)[None]


class CachesInAnAttribute(nn.Linear):
    cached = None

    def forward(self, x):
        if not self.training and self.cached is None:
            self.cached = self.weight.detach().bfloat16().float()
        return F.linear(x, self.weight if self.cached is None else self.cached)


class CachesInAHelper(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.helper = type("Helper", (), {})()
        self.helper.cache = {}

    def forward(self, x):
        if not self.training:
            self.helper.cache.setdefault("weight", self.weight.detach())
        return F.linear(x, self.helper.cache.get("weight", self.weight))


class MergesInPlace(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.delta, self.merged = nn.Parameter(torch.randn(sizes) / 10), False

    def forward(self, x):
        if not (self.training or self.merged):
            self.weight.data += self.delta
            self.merged = True
        return F.linear(x, self.weight if self.merged else self.weight + self.delta)


class SwapsItsData(nn.Linear):
    def forward(self, x):
        if not self.training:
            self.weight.data = self.weight.data.bfloat16().float()
        return super().forward(x)


class Freezes(nn.Linear):
    def forward(self, x):
        if not self.training:
            self.weight.requires_grad_(False)
        return super().forward(x)


class Quantises(nn.Linear):
    def forward(self, x):
        if not self.training and self.weight.is_floating_point():
            self.weight.requires_grad_(False).data = (self.weight.data * 100).to(torch.int8)
        return F.linear(x, self.weight if self.weight.is_floating_point() else self.weight / 100)


class HasAGenerator(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        noise = torch.rand((), generator=self.generator)
        return super().forward(x) * (noise if self.training else 1)


class ReplacesItsParameter(nn.Linear):
    def forward(self, x):
        if not self.training:
            self.weight = nn.Parameter(self.weight.detach(), requires_grad=False)
        return super().forward(x)


class CountsAndDraws(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand(())
        return super().forward(x) * (self.calls * noise if self.training else 1)


CALLS = 0


class CountsInAGlobal(nn.Linear):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return super().forward(x) * (CALLS if self.training else 1)


class CountsInItsClass(nn.Linear):
    calls = 0

    def __init__(self, *sizes):
        super().__init__(*sizes)
        CountsInItsClass.calls = 0

    def count(self):
        type(self).calls += 1

    def forward(self, x):
        self.count()
        return super().forward(x) * (self.calls if self.training else 1)


def with_a_counting_hook(*sizes):
    layer, calls = nn.Linear(*sizes), 0

    def hook(module, args, output):
        nonlocal calls
        calls += 1
        return output * (calls if module.training else 1)

    layer.register_forward_hook(hook)
    return layer


class CountsInAnIterator(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.counter = itertools.count(1)

    def forward(self, x):
        calls = next(self.counter)
        return super().forward(x) * (calls if self.training else 1)


def with_an_observer(*sizes):
    quantization = pytest.importorskip("torch.ao.quantization")
    return nn.Sequential(nn.Linear(*sizes), quantization.FakeQuantize())


def gradients(layer, between):
    global CALLS
    CALLS = 0
    random.seed(0)
    np.random.seed(0)
    model = samples.llama()
    width = model.config.hidden_size
    torch.manual_seed(0)
    model.model.layers[0].self_attn.o_proj = layer(width, width)
    between(model)
    model(input_ids=IDS, labels=IDS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def evaluate(model):
    with torch.no_grad():
        model.eval()(IDS)
    model.train()


def probe(model, pack):
    tokenizer = samples.tokenizer()
    tokenizer.padding_side = "right" if pack else "left"
    with Meter() as meter:  # What a hook counted would be undone too.
        fixkit.Collator(tokenizer, model=model, pack=pack)
    assert meter.multiplications


@pytest.mark.parametrize("pack", [False, True], ids=["padding", "packing"])
@pytest.mark.parametrize(
    "layer",
    [
        CachesInAnAttribute,
        CachesInAHelper,
        MergesInPlace,
        SwapsItsData,
        Freezes,
        Quantises,
        HasAGenerator,
        ReplacesItsParameter,
        CountsAndDraws,
        CountsInAGlobal,
        CountsInItsClass,
        with_a_counting_hook,
    ],
)
def test_the_gradients_are_those_of_a_model_that_was_not_probed(layer, pack):
    expected = gradients(layer, lambda model: None)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(gradients(layer, evaluate), expected, rtol=0, atol=0)
    found = gradients(layer, lambda model: probe(model, pack))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.ao")
@pytest.mark.parametrize("pack", [False, True], ids=["padding", "packing"])
@pytest.mark.parametrize("layer", [CountsInAnIterator, with_an_observer])
def test_a_model_that_cannot_be_restored_is_not_run_and_is_padded_on_the_right(layer, pack):
    def collate(model):
        tokenizer, rows = samples.tokenizer(), samples.rows(4, ragged=True)
        tokenizer.padding_side = "left"
        with Meter() as meter, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = fixkit.Collator(tokenizer, model=model, pack=pack)(rows)
        assert caught
        assert not meter.multiplications
        torch.testing.assert_close(batch["input_ids"], samples.pad(rows)["input_ids"])

    expected = gradients(layer, lambda model: None)
    torch.testing.assert_close(gradients(layer, collate), expected, rtol=0, atol=0)


def test_lazy_parameters_wait_for_the_first_real_batch():
    model, tokenizer = samples.llama(), samples.tokenizer()
    model.model.layers[0].self_attn.o_proj = lazy = nn.LazyLinear(model.config.hidden_size)
    tokenizer.padding_side = "left"
    fixkit.Collator(tokenizer, model=model)
    assert lazy.has_uninitialized_params()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_gets_its_mode_back():
    model = samples.llama()
    model.model.layers[0].mlp.act_fn = scripted = torch.jit.script(nn.Dropout(0.5))
    probe(model, pack=True)
    assert scripted.training


def test_a_model_with_a_higher_order_operator_is_packed():
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > -1e9, torch.sin, torch.cos, (x,))

    model = samples.llama()
    model.model.layers[0].mlp.act_fn = Branches()
    assert fixkit.Collator(model=model, pack=True)(samples.rows(2, True))["input_ids"].shape[0] == 1


def test_deferred_logits_on_the_model_are_not_read():
    model = samples.llama()
    report = fixkit.apply(model, {"loss": {"chunk_tokens": 2}, "report": False})
    model.last_logits = model(IDS).logits
    probe(model, pack=True)
    assert [found for found in report.findings if found.status == "warning"] == []
