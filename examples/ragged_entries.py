"""A Trainer subclass with its own DataLoader, over items that hold a list of entries.

The number of entries and their length vary by item, and the last entry is the one to learn. This
fails with "each element in list of batch should be of equal size". The step is the script's own,
and may not ignore padding.
"""

import torch
from common import command_line, paragraphs, summarise, training_arguments
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

options = command_line(__doc__, "distilbert/distilgpt2", learning_rate=1e-4).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)


def item(index: int, ids: list[int]) -> dict[str, object]:
    """Return some corrupted drafts of a text, and then the text."""
    target = torch.tensor(ids)
    drafts = [target.roll(shift) for shift in range(1, 2 + index % 3)]
    return {
        "entries": [*drafts, target],
        "attention_mask": torch.ones_like(target),
        "labels": target if index % 2 else target.unsqueeze(0),
    }


class LastEntryTrainer(Trainer):
    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_dataset, self.args.per_device_train_batch_size)

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict, *args: object, **kwargs: object
    ) -> torch.Tensor:
        target = inputs["entries"][-1]
        labels = inputs["labels"].view_as(target)
        return model(input_ids=target, attention_mask=inputs["attention_mask"], labels=labels).loss


items = [item(*pair) for pair in enumerate(tokenizer(paragraphs())["input_ids"])]
trainer = LastEntryTrainer(model, training_arguments(options), train_dataset=items)
trainer.train()
summarise(trainer.state.log_history)
