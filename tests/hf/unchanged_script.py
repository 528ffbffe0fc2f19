"""Training code that knows nothing of fixkit. It saves its outcomes under the name it is given."""

import os
import sys

import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.hf import tiny

BROKEN = "--broken" in sys.argv

# A shim: resuming on CPU ranks, transformers 4 asks torch.load for "cpu:0", which it does not know.
torch.serialization.register_package(
    5, lambda storage: None, lambda storage, place: storage if place.startswith("cpu") else None
)


def model():
    """An fp32 model; or, when broken, the same weights in fp16 and lost on the meta device."""
    weights = tiny.llama(tie_word_embeddings=True).half().state_dict()
    with torch.device("meta" if BROKEN else "cpu"):
        made = tiny.llama(tie_word_embeddings=True)
    made.to(torch.float16 if BROKEN else torch.float32).load_state_dict(weights)
    return made


def collator():
    padding = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    return transformers.default_data_collator if BROKEN else padding


def with_trainer(resume=None, **more):
    args = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
    trainer = tiny.trainer(
        None if more else model(),
        # transformers 4 would by default average the ranks' means, which fixkit corrects.
        args={**args, "ddp_find_unused_parameters": True, "average_tokens_across_devices": True},
        train_dataset=tiny.rows(ragged=True),
        data_collator=collator(),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        **more,
    )
    trainer.train(resume)
    trainer.accelerator.wait_for_everyone()
    prediction = trainer.predict(tiny.rows(8))
    return (
        tiny.outcome(trainer),
        prediction.metrics["test_loss"],
        torch.from_numpy(prediction.predictions),
    )


def with_accelerate():
    """Everything is prepared on its own, and the teacher first."""
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(tiny.rows(ragged=True), 4, collate_fn=collator()))
    teacher = accelerator.prepare(tiny.llama(seed=1).eval())
    student = model()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-2, eps=1e-4)
    wrapped, optimizer = accelerator.prepare(student, optimizer)
    losses, norms = [], []
    for batch in loader:
        output = wrapped(**batch)
        with torch.no_grad():
            probs = teacher(**batch).logits.softmax(-1)
        terms = torch.nn.functional.kl_div(output.logits.log_softmax(-1), probs, reduction="none")
        loss = output.loss + (terms * batch["attention_mask"].unsqueeze(-1)).sum()
        accelerator.backward(loss)
        losses.append(loss.detach())
        norms.append(accelerator.clip_grad_norm_(wrapped.parameters(), 10))
        optimizer.step()
        optimizer.zero_grad()
    return ((torch.stack(losses), torch.stack(norms), student.state_dict()),)


if __name__ == "__main__":
    outcomes = {
        "trainer": with_trainer(),
        "resumed": with_trainer(resume="output/checkpoint-3"),
        "model_init": with_trainer(model_init=lambda: model()),
        "accelerate": with_accelerate(),
    }
    torch.save(outcomes, f"{sys.argv[1]}{os.environ.get('RANK', '0')}.pt")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
