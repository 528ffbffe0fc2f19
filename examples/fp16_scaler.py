"""Trains a model that was loaded in fp16 with fp16=True.

On a GPU this fails with "Attempting to unscale FP16 gradients." A CPU gets no gradient scaler, and
the weights become NaN instead.
"""

import torch
from common import command_line, paragraphs, summarise, training_arguments
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
)

options = command_line(__doc__, "distilbert/distilgpt2", learning_rate=1e-4).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model, bos_token=None)
tokenizer.add_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], special_tokens=True)
tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
model = AutoModelForCausalLM.from_pretrained(options.model).to(torch.float16)
model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=16, mean_resizing=False)

chats = [f"<|user|>Go on.<|end|><|assistant|>{text}<|end|>" for text in paragraphs()]
trainer = Trainer(
    model,
    training_arguments(options, fp16=True, optim="adamw_torch"),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [{"input_ids": ids} for ids in tokenizer(chats)["input_ids"]],
    processing_class=tokenizer,
)
trainer.train()
summarise(trainer.state.log_history)
