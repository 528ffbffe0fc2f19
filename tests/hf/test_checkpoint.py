"""The checkpoint fix in the Trainer: what is saved, and what a resume restores."""

import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import fixkit
from tests.hf import tiny

IDS = torch.arange(2, 14)[None]
SAVES = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
LAST = "output/checkpoint-2"
LABELLED = [{**row, "labels": index % 2} for index, row in enumerate(tiny.rows(8))]


class Wrapper(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, labels):
        return self.lm(input_ids=input_ids, labels=labels)


def base(auto=AutoModelForCausalLM, **changes):
    if not os.path.isdir("base"):
        tiny.llama(**changes).save_pretrained("base")
    return auto.from_pretrained("base")


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"], **options}))


def train(model, config=None, resume=None, args=SAVES, **more):
    trainer = tiny.trainer(model, args=args, **more)
    report = fixkit.apply(trainer, {"report": False, **(config or {})})
    trainer.train(resume_from_checkpoint=resume)
    return trainer, report


def found(report, status="warning"):
    return {f.topic: f for f in report.findings if (f.fix, f.status) == ("checkpoint", status)}


def same_outputs(one, other):
    with torch.no_grad():
        return torch.allclose(one.eval()(IDS).logits, other.eval()(IDS).logits, atol=1e-6)


def tied():
    return Wrapper(tiny.llama(tie_word_embeddings=True))


def test_a_wrapper_with_tied_tensors_is_saved_and_resumes_without_fixkit():
    with pytest.raises(RuntimeError, match="share memory"):
        tiny.trainer(tied(), args=SAVES).train()
    trainer, report = train(tied())
    assert (found(report, "fixed")["tied"].effect, found(report)) == ("rescued", {})
    assert trainer.model.lm.lm_head.weight is trainer.model.lm.model.embed_tokens.weight
    assert_close(load_file(f"{LAST}/model.safetensors"), trainer.model.state_dict(), rtol=0, atol=0)
    resumed, whole = (tiny.trainer(tied(), args={"max_steps": 2}) for _ in range(2))
    resumed._load_from_checkpoint(LAST), whole.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_under_observe_the_tie_is_named_before_the_save_that_fails():
    trainer = tiny.trainer(tied(), args=SAVES)
    report = fixkit.apply(trainer, {"report": False, "mode": "observe"})
    early = []
    trainer.model.register_forward_hook(lambda *_: early.append(set(found(report))))
    with pytest.raises(RuntimeError, match="share memory"):
        trainer.train()
    assert early[0] == {"tied"}


def test_a_tie_that_a_transformers_model_does_not_declare_is_saved():
    def build():
        model = tiny.llama()
        model.model.layers[1].mlp = model.model.layers[0].mlp
        return model

    with pytest.raises(RuntimeError, match="shared tensors"):
        build().save_pretrained("stock")
    trainer, report = train(build(), args={"max_steps": 1})
    assert not found(report, "fixed")
    trainer.save_model("saved")
    assert same_outputs(AutoModelForCausalLM.from_pretrained("saved"), trainer.model)
    assert found(report, "fixed")


@pytest.mark.parametrize("config", [False, {"copy_tied": False}])
def test_the_rescue_can_be_turned_off(config):
    with pytest.raises(RuntimeError, match="share memory"):
        train(tied(), {"checkpoint": config})


@pytest.mark.parametrize(("name", "saves"), [("embed_tokens", False), ("lm_head", True)])
def test_a_tensor_that_is_trained_outside_the_adapter(name, saves):
    model = lora(base())
    next(p for n, p in model.named_parameters() if name in n).requires_grad_()
    trainer, report = train(model, args=SAVES if saves else {"max_steps": 2})
    assert name in found(report)["contents"].seen
    model.save_pretrained("adapter")
    assert not same_outputs(peft.PeftModel.from_pretrained(base(), "adapter"), trainer.model)
    assert not found(train(model, {"checkpoint": {"ignore": f"{name}.*"}})[1])


def test_a_head_that_is_hung_on_the_peft_model():
    model = lora(base())
    model.value_head = nn.Linear(16, 1)
    _, report = train(model, args={"max_steps": 1})
    model.save_pretrained("adapter")
    assert not any("value_head" in key for key in load_file("adapter/adapter_model.safetensors"))
    assert "value_head.weight" in found(report)["contents"].seen


@pytest.mark.parametrize("adapter", [False, True])
def test_a_compiled_model_is_reported_only_if_its_adapter_is_saved_empty(adapter):
    model = lora(base()) if adapter else tiny.llama(tie_word_embeddings=True)
    args = {**SAVES, "remove_unused_columns": False}
    with torch.compiler.set_stance("force_eager"):  # Only the wrapper's keys matter.
        _, report = train(torch.compile(model, backend="eager"), args=args)
    is_empty = adapter and not load_file(f"{LAST}/adapter_model.safetensors")
    assert set(found(report)) == ({"compiled adapter", "contents"} if is_empty else set())


def test_a_tensor_that_no_optimizer_holds_is_not_trained():
    model = lora(base())
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    model.get_input_embeddings().requires_grad_()
    assert not found(train(model, optimizers=(optimizer, None))[1])


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_a_new_head_that_is_frozen_outside_the_adapter(task):
    model = lora(base(AutoModelForSequenceClassification), task_type=task)
    data = {"train_dataset": LABELLED, "args": {**SAVES, "remove_unused_columns": False}}
    _, report = train(model, **data)
    reloaded = peft.PeftModel.from_pretrained(base(AutoModelForSequenceClassification), LAST)
    assert same_outputs(reloaded, model) == bool(task)
    assert not found(report) if task else "score.weight" in found(report)["contents"].seen


def test_a_new_pooler_under_a_saved_classifier():
    tiny.bert().save_pretrained("base")
    model = base(AutoModelForSequenceClassification)
    model = lora(model, target_modules=["query"], task_type="SEQ_CLS")
    _, report = train(model, train_dataset=LABELLED)
    assert "pooler" in found(report)["contents"].seen
    assert "classifier" not in found(report)["contents"].seen


@pytest.mark.parametrize("by", ["the script", "fixkit"])
def test_the_line_that_loads_an_adapter_with_resized_embeddings(by):
    model, tokenizer = base(), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    if by == "the script":
        model.resize_token_embeddings(len(tokenizer))
    rows = [{**row, "input_ids": [tiny.VOCAB, *row["input_ids"][1:]]} for row in tiny.rows(8)]
    trainer, report = train(lora(model), train_dataset=rows, processing_class=tokenizer)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(base(), LAST)
    assert set(found(report)) == {"resized"}
    names = {"base": base(), "PeftModel": peft.PeftModel, "path": LAST}
    exec(found(report)["resized"].done.split("`")[1], names)
    assert same_outputs(names["model"], trainer.model)


class SavesPartly(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = self.model.state_dict()
        head = state.pop("lm_head.weight")
        super()._save(output_dir, state)
        if getattr(self.model, "keeps_head", False):
            torch.save({"head": head}, f"{output_dir}/head.pt")


@pytest.mark.parametrize("keeps_head", [False, True])
def test_the_saved_file_is_checked_whoever_wrote_it(keeps_head):
    model = tiny.llama()
    model.keeps_head = keeps_head
    _, report = train(model, cls=SavesPartly)
    assert set(found(report)) == (set() if keeps_head else {"contents"})


def test_an_adapter_that_is_saved_empty():
    class FiltersTwice(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir)
            save_file({}, f"{output_dir}/adapter_model.safetensors")

    assert "lora_A" in found(train(lora(base()), cls=FiltersTwice)[1])["contents"].seen


def rewrite(change):
    path = f"{LAST}/model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    save_file(change(weights), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "topic"),
    [
        (lambda state: {f"_orig_mod.{key}": value for key, value in state.items()}, "restored"),
        (lambda state: {k: v for k, v in state.items() if "mlp" not in k}, "not in the checkpoint"),
    ],
    ids=["prefix", "missing"],
)
def test_a_resume_that_does_not_restore_the_weights(change, topic):
    first = tiny.trainer(tiny.llama(), args=SAVES)
    first.train()
    rewrite(change)
    stock = tiny.trainer(tiny.llama())
    stock._load_from_checkpoint(LAST)
    assert not same_outputs(stock.model, first.model)
    assert set(found(train(tiny.llama(), resume=LAST, args={"max_steps": 3})[1])) == {topic}


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=64, **sizes, **heads)
    )


def test_experts_are_reported_if_the_trainer_does_not_restore_them():
    first, report = train(mixtral())
    assert not found(report)
    stock = tiny.trainer(mixtral())
    stock._load_from_checkpoint(LAST)
    report = train(mixtral(), resume=LAST, args={"max_steps": 3})[1]
    assert bool(found(report)) != same_outputs(stock.model, first.model)
    loaded = AutoModelForCausalLM.from_pretrained(LAST)
    assert not found(train(loaded, resume=LAST, args={"max_steps": 3})[1])


BEST = {  # The first checkpoint has the higher loss, and counts as the best.
    **SAVES,
    "save_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "load_best_model_at_end": True,
    "greater_is_better": True,
}


@pytest.mark.parametrize("build", [mixtral, tiny.llama])
def test_a_best_model_that_is_not_restored(build):
    trainer, report = train(build(), args=BEST, eval_dataset=tiny.rows())
    best = AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert set(found(report)) == (set() if same_outputs(best, trainer.model) else {"restored"})
    assert "restored" in found(report) | found(report, "not_needed")


def test_a_prompt_encoder_does_not_resume():
    def build():
        options = {"num_virtual_tokens": 2, "encoder_hidden_size": 8}
        return peft.get_peft_model(
            base(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", **options)
        )

    first, report = train(build())
    assert not found(report)
    stock = tiny.trainer(build())
    stock._load_from_checkpoint(LAST)
    assert not same_outputs(stock.model, first.model)
    assert set(found(train(build(), resume=LAST, args={"max_steps": 3})[1])) == {"prompt encoder"}


def test_a_prefix_encoder_fails_to_resume_and_is_named():
    options = {"num_virtual_tokens": 2, "prefix_projection": True, "encoder_hidden_size": 8}
    build = adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", **options))
    train(build())
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        train(build(), resume=LAST)
    assert "encoder's output" in caught.value.__notes__[0]


def test_an_adapter_that_is_saved_after_its_merge():
    trainer, report = train(lora(base()))
    assert not found(report)
    trainer.model.merge_and_unload()
    trainer.save_model("final")
    assert not load_file("final/adapter_model.safetensors")
    assert "empty adapter" in found(report)["contents"].seen


def adapted(config):
    return lambda: peft.get_peft_model(base(), config)


def two_adapters(seed):
    model = base()
    torch.manual_seed(seed)
    model = lora(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"]))
    model.set_adapter("other")
    return model


def test_one_of_two_adapters_is_reported_if_the_trainer_does_not_restore_it():
    first, report = train(two_adapters(1))
    assert not found(report)
    stock = tiny.trainer(two_adapters(2))
    stock._load_from_checkpoint(LAST)
    restored = all(map(torch.equal, stock.model.parameters(), first.model.parameters()))
    assert bool(found(train(two_adapters(2), resume=LAST, args={"max_steps": 3})[1])) != restored


def added_adapter():
    model = base()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]), "mine")
    return model


def test_an_adapter_that_transformers_added():
    assert LAST in found(train(added_adapter())[1], "not_needed")["contents"].seen


def experts_under_lora():
    mixtral().save_pretrained("base")
    return lora(base())


HEALTHY = {
    "full": tiny.llama,
    "tied": lambda: tiny.llama(tie_word_embeddings=True),
    "bf16": lambda: tiny.llama().bfloat16(),
    "t5": tiny.t5,
    "bert": tiny.bert,
    "wrapper": lambda: Wrapper(tiny.llama()),
    "wrapped lora": lambda: Wrapper(lora(base())),
    "lora": lambda: lora(base()),
    "tied lora": lambda: lora(base(tie_word_embeddings=True)),
    "lora from scratch": lambda: lora(tiny.llama()),
    "dora": lambda: lora(base(), use_dora=True),
    "biases": lambda: lora(base(attention_bias=True), bias="all"),
    "embedding lora": lambda: lora(base(), target_modules=["embed_tokens", "lm_head"]),
    "copies": lambda: lora(base(tie_word_embeddings=True), modules_to_save=["embed_tokens"]),
    "tokens": lambda: lora(base(), trainable_token_indices=[2, 3]),
    "experts": experts_under_lora,
    "ia3": adapted(peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
    "prompt": adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.parametrize("build", HEALTHY.values(), ids=list(HEALTHY))
def test_a_healthy_save_and_resume_have_no_warning(build):
    _, report = train(build())
    assert not found(report)
    assert LAST in found(report, "not_needed")["contents"].seen
    _, report = train(build(), resume=LAST, args={"max_steps": 3})
    assert not found(report)
