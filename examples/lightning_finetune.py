"""Fine-tunes Pythia-70m on the Python language reference, in Lightning.

Without the callback the ragged samples will not batch. If they did, Adam would turn the fp16
weights into NaN, and a short microbatch would count as much as a long one.
"""

import lightning as L
import torch
from common import command_line, paragraphs
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fixkit_lightning import FixKit


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).to(torch.float16).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        loss = self.model(**batch).loss
        self.log("loss", loss, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)


options = command_line(__doc__, "EleutherAI/pythia-70m", learning_rate=1e-5).parse_args()
L.seed_everything(0)
module = LanguageModel(options.model, options.learning_rate)

texts = [text + module.tokenizer.eos_token for text in paragraphs()]
encoded = map(torch.tensor, module.tokenizer(texts)["input_ids"])
rows = [{"input_ids": ids, "labels": ids} for ids in encoded]
training = DataLoader([row for index, row in enumerate(rows) if index % 12], 2, shuffle=True)
held_out = DataLoader(rows[::12], 4)

trainer = L.Trainer(
    callbacks=[FixKit()],
    devices=1,
    max_steps=options.steps,
    accumulate_grad_batches=2,
    default_root_dir=options.output,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
[before] = trainer.validate(module, held_out, verbose=False)
trainer.fit(module, training)
[after] = trainer.validate(module, held_out, verbose=False)
print(f"Held-out text. Loss: {before['loss']:.3f} -> {after['loss']:.3f}")
