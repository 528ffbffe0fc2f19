"""What the examples share: their command line, their text and their summary."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import TrainingArguments


def command_line(description: str, model: str, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--model", default=model, help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--output", default="output", help="the trainer's folder")
    return parser


def paragraphs() -> list[str]:
    """Return the prose of the Python language reference, which comes with Python."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper())
    return list(dict.fromkeys(text for text in prose if 250 < len(text) < 600))


def training_arguments(options: argparse.Namespace, **more: object) -> TrainingArguments:
    return TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=4,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
        **more,
    )


def summarise(history: list[dict[str, float]]) -> None:
    """Print the mean loss of the first and of the last quarter of the steps."""
    losses = [entry["loss"] for entry in history if "loss" in entry]
    count = max(1, len(losses) // 4)
    print(f"Loss: {sum(losses[:count]) / count:.3f} -> {sum(losses[-count:]) / count:.3f}")
