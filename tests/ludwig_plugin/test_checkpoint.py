"""The checkpoint fix in Ludwig."""

import peft
import pytest
import transformers

from tests.ludwig_plugin import tiny

SAVES = {"skip_save_model": False, "skip_save_progress": False, "output_directory": "results"}


def topics(report, status):
    return {f.topic for f in report.findings if (f.fix, f.status) == ("checkpoint", status)}


def test_an_adapter_that_is_saved_and_resumed_has_no_warning():
    settings = tiny.config(tiny.save_base("base", "llama"), adapter={"type": "lora"})
    model, report = tiny.build(settings)
    *_, folder = tiny.train(model, **SAVES)
    assert not topics(report, "warning")
    assert topics(report, "not_needed") & {"contents", "restored"}
    settings["trainer"]["epochs"] = 2
    model, report = tiny.build(settings)
    tiny.train(model, model_resume_path=folder, **SAVES)
    assert not topics(report, "warning")


def test_an_adapter_whose_embeddings_grew():
    words = tiny.tokenizer("llama")
    base = tiny.save_base("base", "llama", words)
    words.add_tokens(["<new>"])
    words.save_pretrained(base)
    model, report = tiny.build(tiny.config(base, adapter={"type": "lora"}))
    *_, folder = tiny.train(
        model, tiny.ROWS.assign(question="<new> " + tiny.ROWS.question), **SAVES
    )
    assert topics(report, "warning") == {"resized"}
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base), f"{folder}/model/model_weights"
        )
