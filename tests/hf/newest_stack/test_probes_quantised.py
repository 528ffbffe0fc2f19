"""bitsandbytes repacks a 4-bit layer in eval mode on some CPUs. Here it does so on any."""

import bitsandbytes as bnb
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fixkit
from fixkit.testing import samples


def quantised(nested):
    model = samples.llama(hidden_size=64)
    layer = bnb.nn.Linear4bit(64, 64, False, quant_type="nf4", compress_statistics=nested).to("cpu")
    layer.support_avx512bf16_for_cpu = True
    model.model.layers[0].self_attn.o_proj = layer
    return model, layer


def gradients(model):
    ids = torch.arange(4, 20)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_the_probe_repacks_passes_gradients_again(nested):
    model, layer = quantised(nested)
    tokenizer = samples.tokenizer()
    tokenizer.padding_side = "left"
    packed = []

    class Note(TorchDispatchMode):  # What a hook noted would be undone too.
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            packed.append(getattr(layer.weight.quant_state, "packing_format_for_cpu", False))
            return op(*args, **(kwargs or {}))

    with Note():
        fixkit.Collator(tokenizer, model=model)
    assert any(packed)
    assert not getattr(layer.weight.quant_state, "packing_format_for_cpu", False)
    torch.testing.assert_close(gradients(model), gradients(quantised(nested)[0]), rtol=0, atol=0)
