"""Fine-tunes Pythia-70m on the Python language reference, in Composer.

Without FixKit the ragged samples will not batch, and Adam would turn the fp16 weights into NaN.
"""

import torch
from common import command_line, paragraphs
from composer import Trainer
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixkit_composer import FixKit

options = command_line(__doc__, "EleutherAI/pythia-70m", learning_rate=1e-5).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = HuggingFaceModel(
    AutoModelForCausalLM.from_pretrained(options.model).to(torch.float16),
    tokenizer,
    use_logits=True,
    metrics=[LanguageCrossEntropy(), LanguagePerplexity()],
)

texts = [text + tokenizer.eos_token for text in paragraphs()]
tokens = [torch.tensor(ids) for ids in tokenizer(texts)["input_ids"]]
rows = [{"input_ids": ids, "labels": ids} for ids in tokens]

trainer = Trainer(
    model=model,
    algorithms=[FixKit()],
    train_dataloader=DataLoader([row for i, row in enumerate(rows) if i % 12], 8, shuffle=True),
    eval_dataloader=DataLoader(rows[::12], 4),
    optimizers=torch.optim.AdamW(model.parameters(), options.learning_rate),
    device_train_microbatch_size=4,
    max_duration=f"{options.steps}ba",
    progress_bar=False,
    seed=0,
)
trainer.eval()
before = trainer.state.eval_metric_values["LanguageCrossEntropy"]
trainer.fit()  # It ends with another evaluation.
after = trainer.state.eval_metric_values["LanguageCrossEntropy"]
print(f"Held-out text. Loss: {before:.3f} -> {after:.3f}")
