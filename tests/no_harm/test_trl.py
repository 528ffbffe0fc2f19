"""TRL's trainers, with their defaults and gradient accumulation."""

import bitsandbytes
import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental import gkd, orpo

from tests.no_harm.runs import IDS, SIZES, TEMPLATE, assert_no_harm, settings, tokenizer, words


def llama(kind=transformers.LlamaForCausalLM, **changes):
    return kind(transformers.LlamaConfig(**{**SIZES, **IDS, "initializer_range": 0.2, **changes}))


def saved(model):
    """TRL loads the reference model from where the model came from."""
    model.save_pretrained("model")
    return type(model).from_pretrained("model")


def data(row):
    return datasets.Dataset.from_list([row(i) for i in range(16)])


def common(config, row, template=None, **changes):
    changes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, **changes}
    return {
        "args": config(**settings(**changes)),
        "train_dataset": data(row),
        "processing_class": tokenizer(chat_template=template),
    }


def text(i):
    return {"text": words(i, 4 + i)}


def pair(i):
    return {"prompt": words(i, 3 + i % 4), "completion": f" {words(3 * i, 2 + i % 7)}"}


def chat(i):
    turns = zip(("user", "assistant"), pair(i).values(), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def preference(i):
    prompt, chosen = pair(i).values()
    return {"prompt": prompt, "chosen": chosen, "rejected": f" {words(i + 9, 1 + i % 5)}"}


def sft(row, model=llama, peft_config=None, **changes):
    return lambda: trl.SFTTrainer(
        model(), peft_config=peft_config, **common(trl.SFTConfig, row, **changes)
    )


def four_bit():
    llama(hidden_size=64, intermediate_size=64).save_pretrained("model")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.LlamaForCausalLM.from_pretrained(
        "model", quantization_config=nf4, device_map="cpu"
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    return model


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)


def dpo():
    return trl.DPOTrainer(saved(llama()), **common(trl.DPOConfig, preference))


def kto():
    more = common(trl.KTOConfig, lambda i: {**pair(i), "label": i % 2 == 0})
    return trl.KTOTrainer(saved(llama()), **more)


def reward():
    model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
    return trl.RewardTrainer(model, **common(trl.RewardConfig, preference))


def grpo():
    def ones(completions, **_):
        return [float(completion.count("1")) for completion in completions]

    changes = {"num_generations": 4, "max_completion_length": 6}
    more = common(trl.GRPOConfig, lambda i: {"prompt": words(i, 2 + i % 3)}, **changes)
    return trl.GRPOTrainer(llama(), ones, **more)


def distillation():
    more = common(gkd.GKDConfig, chat, TEMPLATE, max_new_tokens=4, max_length=64)
    return gkd.GKDTrainer(llama(), llama(), **more)


def odds_ratio():
    more = common(orpo.ORPOConfig, preference, max_length=64, remove_unused_columns=False)
    return orpo.ORPOTrainer(llama(), **more)


RUNS = {
    "SFT": sft(text),
    "SFT on completions": sft(pair),
    "SFT on prompts too": sft(pair, completion_only_loss=False),
    "SFT on conversations": sft(chat, template=TEMPLATE),
    "SFT with LoRA": lambda: sft(text, peft_config=lora())(),
    "DPO": dpo,
    "KTO": kto,
    "Reward": reward,
    "GRPO": grpo,
    "GKD": distillation,
    "ORPO": odds_ratio,
}


@pytest.mark.parametrize("build", RUNS.values(), ids=RUNS)
def test_a_trainer(build):
    assert_no_harm(build)


def test_qlora():
    assert_no_harm(lambda: sft(pair, four_bit, lora())())


def test_lora_on_an_fp16_base_under_bf16_autocast():
    def base():
        return llama().to(torch.float16)

    assert_no_harm(lambda: sft(text, base, lora(), bf16=True)())
