"""Teaches SmolLM2-135M-Instruct to answer for an imaginary bakery, briefly, and then to stop.

The conversations go to the Trainer as they are stored. Only the assistant's turns are trained, with
the model's own chat template, and the samples of a batch are packed.
"""

import json
from pathlib import Path

import torch
from common import command_line, summarise, training_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import fixkit

parser = command_line(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate=2e-4)
parser.add_argument("--data", type=Path, default=Path(__file__).with_name("chat_bakery.jsonl"))
parser.set_defaults(steps=30)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model).to(torch.float32)
rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]


def ask(question: str) -> None:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    output = model.eval().generate(**prompt, max_new_tokens=48, do_sample=False)
    answer = output[0, prompt["input_ids"].shape[1] :]
    stopped = torch.isin(answer[-1].cpu(), torch.tensor(model.generation_config.eos_token_id))
    text = tokenizer.decode(answer, skip_special_tokens=True)
    print(f"{question}\n  {text!r} ({'stopped' if stopped else 'cut off'})")


# None of these is in the data word for word.
questions = ["What time do you open?", "Where can I find the bakery?", "Can I bring my dog inside?"]
print("Before:")
ask(questions[0])

collator = fixkit.Collator(tokenizer, model=model, max_length=256)
trainer = Trainer(model, training_arguments(options), collator, train_dataset=rows)
fixkit.apply(trainer, {"collate": {"pack": True}})
trainer.train()
summarise(trainer.state.log_history)
print(collator.counts)

print("After:")
for question in questions:
    ask(question)
