"""Fine-tunes Pythia-70m on the Python language reference.

As it stands this fails three times over: the tokenizer cannot pad, the labels are ragged, and Adam
turns fp16 weights into NaN.
"""

import torch
from common import command_line, paragraphs, summarise, training_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

options = command_line(__doc__, "EleutherAI/pythia-70m", learning_rate=3e-5).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model).to(torch.float16)

texts = [text + tokenizer.eos_token for text in paragraphs()]
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]

trainer = Trainer(
    model, training_arguments(options), train_dataset=rows, processing_class=tokenizer
)
trainer.train()
summarise(trainer.state.log_history)

prompt = tokenizer("An exception is raised when", return_tensors="pt").to(model.device)
answer = model.eval().generate(prompt["input_ids"], max_new_tokens=20, repetition_penalty=1.3)
print(tokenizer.decode(answer[0]))
