"""LoRA on a base that bitsandbytes quantises, with a tokenizer that has no BOS and no pad."""

import pytest
import torch

import fixkit_ludwig
from tests.ludwig_plugin import tiny

pytestmark = pytest.mark.skipif(tiny.IS_OLD, reason="Its bitsandbytes needs a GPU.")


@pytest.mark.parametrize("bits", [4, 8])
def test_it_trains_saves_loads_and_predicts(tmp_path, bits):
    base = tiny.save_base(tmp_path / "base", "falcon", hidden=64)
    more = {"adapter": {"type": "lora", "dropout": 0.0}, "quantization": {"bits": bits}}
    settings = tiny.config(base, trainer={"epochs": 3, "learning_rate": 0.02}, **more)
    with pytest.raises(TypeError, match="must be Tensor, not bool"):
        tiny.train(tiny.build(settings, None)[0])

    whole, _ = tiny.build(settings, {"loss": False, **tiny.QUIET})
    tiny.train(whole)
    model, report = tiny.build(settings, {"loss": {"chunk_tokens": 8}, **tiny.QUIET})
    stats, _, folder = tiny.train(model, skip_save_model=False)
    losses = stats.training["answer"]["loss"]
    assert losses[-1] < losses[0]
    assert f"Linear{bits}bit" in str(model.model)
    adapters = [
        {name: tensor for name, tensor in tiny.weights(one).items() if "lora" in name}
        for one in (model, whole)
    ]
    torch.testing.assert_close(*adapters, rtol=1e-3, atol=1e-4)
    assert tiny.found(report, "fixed", "loss")
    assert not tiny.found(report, "warning")
    loaded = fixkit_ludwig.load(f"{folder}/model", tiny.QUIET)
    for name, tensor in tiny.weights(loaded).items():
        assert "lora" not in name or tensor.equal(adapters[0][name])
    # Ludwig trains the layers that are not quantised in fp32 and loads them in fp16, so answers
    # can part after a close call.
    first = [[text[0] for text in tiny.responses(one)] for one in (loaded, model)]
    assert first[0] == first[1]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoint_is_read_back_at_the_end_and_on_resuming(tmp_path, bits):
    base = tiny.save_base(tmp_path / "base", "healthy", hidden=64)

    def adapter_after(epochs, fixes=tiny.QUIET, **options):
        more = {"adapter": {"type": "lora", "dropout": 0.0}, "quantization": {"bits": bits}}
        model, _ = tiny.build(tiny.config(base, trainer={"epochs": epochs}, **more), fixes)
        *_, folder = tiny.train(model, skip_save_model=False, skip_save_progress=False, **options)
        return {name: one for name, one in tiny.weights(model).items() if "lora" in name}, folder

    with pytest.raises(RuntimeError, match=r"Unexpected keys|Loading a quantized checkpoint"):
        adapter_after(1, None)
    _, folder = adapter_after(1)
    with tiny.recording() as seen:
        resumed, _ = adapter_after(2, model_resume_path=folder)
    assert len(seen.batches) == 1
    torch.testing.assert_close(resumed, adapter_after(2)[0])
