"""Builds a model on the meta device, loads its weights, and only then materializes it.

This prints "All keys matched successfully" and loads nothing. Where the new memory is zeros, the
loss stays at the logarithm of the vocabulary size.
"""

import torch
from common import command_line, paragraphs, summarise, training_arguments
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer

options = command_line(__doc__, "distilbert/distilgpt2", learning_rate=1e-4).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)
checkpoint = AutoModelForCausalLM.from_pretrained(options.model).state_dict()

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
print(model.load_state_dict(checkpoint))
model.to_empty(device="cpu")  # No initialiser: the weights are meant to be the checkpoint's.

tokenized = tokenizer(paragraphs())["input_ids"]
# The first token is never predicted. Unless masked, transformers 4 counts it and scales the loss.
rows = [{"input_ids": ids[:48], "labels": [-100, *ids[1:48]]} for ids in tokenized if ids[47:]]
trainer = Trainer(model, training_arguments(options), train_dataset=rows)
trainer.train()
summarise(trainer.state.log_history)
