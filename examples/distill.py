"""Distils a model into a shallower copy, in an Accelerate loop with a hand-written loss.

Every line of the loss makes a [tokens, vocabulary] tensor, so it runs out of memory. To see that on
a machine with plenty, the training may take only --memory-cap MiB.
"""

import copy
import resource
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from common import command_line, paragraphs, summarise
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPERATURE = 2.0

parser = command_line(__doc__, "distilbert/distilgpt2", learning_rate=1e-4)
parser.add_argument("--memory-cap", type=int, default=2000)
parser.set_defaults(steps=8)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
teacher = AutoModelForCausalLM.from_pretrained(options.model).eval()
config = copy.deepcopy(teacher.config)
config.num_hidden_layers = 1
student = AutoModelForCausalLM.from_config(config)
student.load_state_dict(teacher.state_dict(), strict=False)

stream = torch.tensor([i for ids in tokenizer(paragraphs())["input_ids"] for i in ids])
rows = [
    {"input_ids": ids, "labels": ids.masked_fill(torch.arange(256) >= 256 - 8 * (row % 8), -100)}
    for row, ids in enumerate(stream.unfold(0, 256, 128))
]

accelerator = Accelerator()
optimizer = torch.optim.AdamW(student.parameters(), lr=options.learning_rate, fused=True)
student, teacher, optimizer, loader = accelerator.prepare(
    student, teacher, optimizer, DataLoader(rows, batch_size=8)
)


def cap_memory(extra: int) -> None:
    if accelerator.device.type == "cuda":
        total = torch.cuda.get_device_properties(accelerator.device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + extra) / total)
    elif Path("/proc/self/statm").exists():
        torch.ones(1 << 20).sum()  # Starts the worker threads, whose stacks count too.
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + extra, used + extra))


def train_step(batch: dict[str, torch.Tensor]) -> float:
    output = student(**batch)
    with torch.no_grad():
        teacher_output = teacher(**batch)
    target = F.softmax(teacher_output.logits / TEMPERATURE, dim=-1)
    log_predicted = F.log_softmax(output.logits / TEMPERATURE, dim=-1)
    divergence = torch.nn.KLDivLoss(reduction="none")(log_predicted, target)
    mask = (batch["labels"] >= 0).unsqueeze(-1)
    divergence = (divergence * mask).sum() / mask.sum()
    loss = 0.8 * output.loss + divergence * TEMPERATURE**2
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


cap_memory(options.memory_cap << 20)
history = []
while len(history) < options.steps:
    for batch, _ in zip(loader, range(options.steps - len(history)), strict=False):
        history.append({"loss": train_step(batch)})
        print(history[-1], flush=True)
summarise(history)
