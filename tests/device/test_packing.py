"""Packing through transformers' own FlashAttention code, with a stand-in for the kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils as flash_utils

import fixkit
from tests.device import monitor
from tests.device.loop import outcomes, watch
from tests.device.simulator import DEVICE, on_host
from tests.hf import tiny

PACKED = {"collate": {"pack": True}, "loss": False, "report": False}
ROWS = tiny.rows(5, ragged=True)


def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    """Each is ``[batch, tokens, heads, size]``."""
    if q.is_cpu:
        raise NotImplementedError("Could not run 'flash_attn' with arguments from the CPU")
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return output.transpose(1, 2)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal
):
    assert (cu_seqlens_q.dtype, cu_seqlens_q.device) == (torch.int32, q.device)
    spans = list(itertools.pairwise(on_host(cu_seqlens_q).tolist()))
    assert max_seqlen_q == max(stop - start for start, stop in spans)
    samples = ([tensor[None, start:stop] for tensor in (q, k, v)] for start, stop in spans)
    return torch.cat([flash_attn_func(*one, softmax_scale, causal)[0] for one in samples])


@pytest.fixture
def flash_model(monkeypatch):
    kernels = flash_attn_func, flash_attn_varlen_func, None
    helpers = flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *a, **k: (*kernels, *helpers))
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    model = tiny.llama()
    model.config._attn_implementation = "flash_attention_2"
    return model


def padded(device=DEVICE):
    batch = fixkit.Collator(tiny.tokenizer())(ROWS)
    return {key: value.to(device) for key, value in batch.items()}


def assert_gradients_of_the_padded_batch(model):
    plain = tiny.llama()
    plain(**padded("cpu")).loss.backward()
    ours = [parameter.grad.cpu() for parameter in model.parameters()]
    torch.testing.assert_close(ours, [parameter.grad for parameter in plain.parameters()])


def watched(model):
    return watch(model.to(DEVICE), torch.optim.SGD(model.parameters(), 0.1), PACKED)


def test_flash_attention_gets_the_boundaries_and_its_layers_do_not_sync(flash_model):
    _, report = watched(flash_model)
    batch = padded()
    for _ in range(10):  # The labels of the first microbatches are checked.
        flash_model(**batch)
    with monitor.counting_syncs() as syncs:
        loss = flash_model(**batch).loss
    loss.backward()
    assert_gradients_of_the_padded_batch(flash_model)
    assert ("collate", "collate.pack") in outcomes(report, "fixed")
    assert len(monitor.in_fixkit(syncs)) == 1
    assert not [place for place in syncs if "flash" in place]


def test_a_model_that_refuses_the_boundaries_gets_position_ids(flash_model):
    def refuse(module, args, kwargs):
        if "cu_seq_lens_q" in kwargs:
            raise TypeError("got an unexpected keyword argument 'cu_seq_lens_q'")

    flash_model.model.layers[0].register_forward_pre_hook(refuse, with_kwargs=True)
    _, report = watched(flash_model)
    flash_model(**padded()).loss.backward()
    assert_gradients_of_the_padded_batch(flash_model)
    assert ("collate", "collate.pack") in outcomes(report, "fixed")


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_collator_takes_a_flash_model_before_or_after_its_move(flash_model, is_moved, recwarn):
    model = flash_model.to(DEVICE) if is_moved else flash_model
    batch = fixkit.Collator(tiny.tokenizer(), model=model, pack=True)(ROWS)
    assert any("FlashAttention" in str(warning.message) for warning in recwarn) != is_moved
    assert len(batch["input_ids"]) == 1
    model.to(DEVICE)(**{key: value.to(DEVICE) for key, value in batch.items()}).loss.backward()
    assert_gradients_of_the_padded_batch(model)


def test_a_late_loss_on_padding_stops_the_run_before_the_optimizer():
    model, batch = tiny.llama(num_hidden_layers=1), padded()
    steps, _ = watched(model)
    for _ in range(11):
        steps.before_backward(model(**batch).loss).backward()
        steps.after_backward()
    steps.before_backward(model(**{**batch, "labels": batch["input_ids"]}).loss).backward()
    with pytest.raises(fixkit.FixkitError, match="output at padding"):
        steps.after_backward()


def test_the_probe_sees_dropout_on_the_device_and_leaves_its_generator():
    model = tiny.llama(num_hidden_layers=1, attention_dropout=1e-6)
    _, report = watched(model)
    twin, batch = tiny.llama(num_hidden_layers=1, attention_dropout=1e-6).to(DEVICE), padded()
    full = {key: value[-1:] for key, value in batch.items()}  # With no padding, it is not packed.

    def state_after(run):
        torch.manual_seed(0)
        run(**full)
        return torch.sim.get_rng_state(DEVICE)

    assert torch.equal(state_after(model), state_after(twin))
    model(**batch)
    assert [f.effect for f in report.findings if f.topic == "packing"] == ["changed_result"]


def test_a_captured_call_is_not_packed():
    model = tiny.llama(num_hidden_layers=1, attn_implementation="eager")
    _, report = watched(model)
    batch = padded()
    expected = model(**batch).loss.cpu()
    with monitor.Graph().capture():
        loss = model(**batch).loss
    torch.testing.assert_close(loss.cpu(), expected)
    assert any(f.topic == "packing: CUDA graph" for f in report.findings)
