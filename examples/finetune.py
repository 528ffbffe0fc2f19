"""Fine-tunes Pythia-70m on the Python language reference.

As it stands this fails twice over: the samples are ragged and will not batch, and if they did,
Adam would turn the fp16 weights into NaN.
"""

import torch
from common import command_line, paragraphs, training_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

options = command_line(__doc__, "EleutherAI/pythia-70m", learning_rate=1e-5).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model).to(torch.float16)

texts = [text + tokenizer.eos_token for text in paragraphs()]
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]

trainer = Trainer(
    model,
    training_arguments(options, eval_on_start=True, per_device_eval_batch_size=4),
    train_dataset=[row for index, row in enumerate(rows) if index % 12],
    eval_dataset=rows[::12],
    processing_class=tokenizer,
)
trainer.train()
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]
print(f"Held-out text. Loss: {before:.3f} -> {after:.3f}")

prompt = tokenizer("An exception is raised when", return_tensors="pt").to(model.device)
answer = model.eval().generate(prompt["input_ids"], max_new_tokens=20, repetition_penalty=1.3)
print(tokenizer.decode(answer[0]))
