"""Merges into quantised weights, and the saves and merges that a script makes itself."""

import copy
import json
import pickle
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from fixkit_hf import peft_events
from tests.hf import tiny
from tests.hf.test_checkpoint import IDS, found, lora, train
from tests.processes import run


def quantised(bits):
    tiny.llama(hidden_size=64, intermediate_size=64, initializer_range=0.1).save_pretrained("base")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}) if bits else None
    return transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, device_map="cpu"
    )


def logits(model):
    with torch.no_grad():  # In eval mode bitsandbytes may repack its weights.
        return model.train()(IDS).logits.float() + 0


@pytest.mark.parametrize(("bits", "dora"), [(4, False), (4, True), (8, False), (None, False)])
def test_a_merge_is_reported_if_it_rounds_the_update_away(bits, dora):
    start = logits(quantised(bits))
    model = lora(quantised(bits), use_dora=dora)
    _, report = train(model, args={"max_steps": 2, "learning_rate": 1e-4})
    assert not found(report)
    tuned = logits(model)
    lost = (logits(model.merge_and_unload()) - tuned).norm() / (tuned - start).norm()
    assert bool(lost > 0.2) == bool(bits)
    assert set(found(report)) == ({"merge"} if bits else set())


def test_an_update_that_survives_the_rounding_has_no_warning():
    model = lora(quantised(8), init_lora_weights=False, lora_alpha=32)
    _, report = train(model, args={"max_steps": 1})
    model.merge_and_unload()
    assert not found(report)


def test_copies_of_a_watched_layer_hold_nothing_of_fixkit():
    model = lora(quantised(4))
    train(model, args={"max_steps": 1})
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    assert b"fixkit" not in pickle.dumps(layer)
    copy.deepcopy(layer).merge()
    assert not layer.merged


@pytest.fixture
def _as_under_fixkit_run(monkeypatch):
    monkeypatch.setattr(peft.PeftModel, "save_pretrained", peft.PeftModel.save_pretrained)
    for name in ("merge_and_unload", "merge_adapter"):
        monkeypatch.setattr(peft.LoraModel, name, getattr(peft.LoraModel, name))
    peft_events.patch_classes(peft)


@pytest.mark.usefixtures("_as_under_fixkit_run")
@pytest.mark.parametrize("folder", ["adapter", "merged"])
def test_a_merged_model_that_is_saved_beside_its_adapter(folder):
    model = lora(quantised(None))
    _, report = train(model, args={"max_steps": 2})
    model.save_pretrained("adapter")
    tuned, merged = logits(model), model.merge_and_unload()
    merged.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert torch.allclose(logits(loaded), tuned, atol=1e-5) == (folder == "merged")
    assert set(found(report)) == (set() if folder == "merged" else {"merged beside adapter"})
    assert b"fixkit" not in pickle.dumps(merged)


@pytest.mark.usefixtures("_as_under_fixkit_run")
def test_a_merged_base_may_be_saved_beside_its_next_adapter():
    model = lora(lora(quantised(None), init_lora_weights=False).merge_and_unload())
    _, report = train(model, args={"max_steps": 2})
    model.save_pretrained("both")
    tuned = logits(model)
    model.unload().save_pretrained("both")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("both")
    assert torch.allclose(logits(loaded), tuned, atol=1e-5)
    assert not found(report)


SCRIPT = """
import json, accelerate, torch
from tests.hf.newest_stack.test_merge import IDS, lora, quantised

model = lora(quantised(None))
model.get_output_embeddings().requires_grad_()
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
accelerator.backward(model(IDS, labels=IDS).loss)
optimizer.step()
model.save_pretrained("adapter")
json.dump(json.load(open("report.json")), open("loop.json", "w"))

lora(quantised(4), init_lora_weights=False, lora_alpha=0.1).merge_and_unload()
"""


@pytest.mark.slow
def test_a_scripts_own_save_and_merge_under_fixkit_run():
    Path("script.py").write_text(SCRIPT)
    Path("fixkit.yaml").write_text("report: {path: report.json}")
    run(sys.executable, "-m", "fixkit", "run", sys.executable, "script.py")
    for file, topic in (("loop.json", "contents"), ("report.json", "merge")):
        rows = json.loads(Path(file).read_text())["findings"]
        assert ("checkpoint", "warning", topic) in {
            (f["fix"], f["status"], f["topic"]) for f in rows
        }
