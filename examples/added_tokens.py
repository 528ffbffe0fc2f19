"""Trains with a tokenizer that has no BOS, no pad token, and chat tokens that the model lacks.

This fails with "Asking to pad but the tokenizer does not have a padding token", and after that it
would fail with an index out of range in the embeddings.
"""

from common import command_line, paragraphs, summarise, training_arguments
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
)

options = command_line(__doc__, "distilbert/distilgpt2", learning_rate=1e-4).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model, bos_token=None)
tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
model = AutoModelForCausalLM.from_pretrained(options.model)

chats = [f"<|user|>Go on.<|assistant|>{text}{tokenizer.eos_token}" for text in paragraphs()]
trainer = Trainer(
    model,
    training_arguments(options),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [{"input_ids": ids} for ids in tokenizer(chats)["input_ids"]],
    processing_class=tokenizer,
)
trainer.train()
summarise(trainer.state.log_history)
