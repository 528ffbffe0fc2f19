"""Time and memory of a head and its loss, forward and backward, for each implementation.

    python benchmarks/loss.py [--quick] [--case TEXT] [--only TEXT] [--threads N] [--plot FILE]

In each round the bare matmuls and all implementations run in turn. Time is an implementation's
best round over the bare matmuls' best. Memory is the peak above the inputs and the gradients.
"""

import argparse
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import MIB, peak_above_rest, seconds
from torch import Tensor, nn

import fixkit

TEMPERATURE = 2.0
TOO_SLOW_TO_REPEAT = 4
HOOKED: dict[nn.Linear, nn.Linear] = {}


@dataclass(frozen=True)
class Case:
    name: str
    loss: str = "cross-entropy"
    tokens: int = 2048
    hidden: int = 1024  # With this vocabulary, Llama-3-8B's head at a quarter scale.
    vocabulary: int = 32_064
    dtype: torch.dtype = torch.bfloat16
    half_ignored: bool = False
    frozen: bool = False

    @property
    def has_teacher(self) -> bool:
        return "KL" in self.loss


small_fp32 = partial(Case, hidden=576, vocabulary=49_152, dtype=torch.float32)
TABLES = {
    "bf16": [Case("Wide"), Case("Short", tokens=512), Case("Four losses", "four")],
    "bf16, other losses": [
        Case("Frozen head", frozen=True),
        Case("Log-probabilities", "log-probs"),
        Case("KL, temperature 2", "KL"),
    ],
    "fp32": [
        small_fp32("Cross-entropy"),
        small_fp32("Half the labels ignored", half_ignored=True),
        small_fp32("KL, temperature 2", "KL"),
        small_fp32("KL by hand plus own loss", "own and KL"),
    ],
}


@dataclass
class Inputs:
    hidden: Tensor
    head: nn.Linear
    teacher_hidden: Tensor
    teacher_head: nn.Linear
    labels: Tensor

    @staticmethod
    def make(case: Case, device: str) -> "Inputs":
        torch.manual_seed(0)
        with torch.device(device):
            heads = [nn.Linear(case.hidden, case.vocabulary, bias=False) for _ in range(2)]
            labels = torch.randint(case.vocabulary, (case.tokens,))
            hidden = [3 * torch.randn(case.tokens, case.hidden).to(case.dtype) for _ in range(2)]
        if case.half_ignored:
            labels[::2] = -100
        head = heads[0].to(case.dtype).requires_grad_(not case.frozen)
        teacher = heads[1].to(case.dtype).requires_grad_(False)
        return Inputs(hidden[0].requires_grad_(), head, hidden[1], teacher, labels)

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for tensor in (self.hidden, self.head.weight) if tensor.requires_grad]


Loss = Callable[[Inputs], Tensor]


def plain_cross_entropy(x: Inputs) -> Tensor:
    return F.cross_entropy(x.head(x.hidden).float(), x.labels)


def plain_four(x: Inputs) -> Tensor:
    parts = zip(x.head(x.hidden).chunk(4), x.labels.chunk(4), strict=True)
    return sum(F.cross_entropy(logits.float(), labels) for logits, labels in parts)


def four_calls(loss: Loss, x: Inputs) -> Tensor:
    parts = zip(x.hidden.chunk(4), x.labels.chunk(4), strict=True)
    return sum(loss(dataclasses.replace(x, hidden=h, labels=y)).float() for h, y in parts)


def plain_log_probs(x: Inputs) -> Tensor:
    return -x.head(x.hidden).float().log_softmax(-1).gather(1, x.labels[:, None]).mean()


def plain_kl(x: Inputs) -> Tensor:
    student = F.log_softmax(x.head(x.hidden).float() / TEMPERATURE, -1)
    teacher = F.softmax(x.teacher_head(x.teacher_hidden).float() / TEMPERATURE, -1)
    return F.kl_div(student, teacher, reduction="batchmean") * TEMPERATURE**2


def by_hand(x: Inputs) -> Tensor:
    logits = x.head(x.hidden)
    own = F.cross_entropy(logits, x.labels)
    teacher = F.softmax(x.teacher_head(x.teacher_hidden) / TEMPERATURE, dim=-1)
    student = F.log_softmax(logits / TEMPERATURE, dim=-1)
    mask = (x.labels >= 0).unsqueeze(-1)
    terms = nn.KLDivLoss(reduction="none")(student, teacher) * mask
    return own + terms.sum() / mask.sum() * TEMPERATURE**2


def deferred(loss: Loss, x: Inputs) -> Tensor:
    """The other implementations must not meet fixkit's hook, so it goes on layers of its own."""
    for layer in (x.head, x.teacher_head):
        if layer not in HOOKED:
            HOOKED[layer] = nn.Linear(layer.in_features, layer.out_features, False, "meta")
            HOOKED[layer].weight = layer.weight
            fixkit.apply(HOOKED[layer], {"loss": {"head": ""}, "report": False})
    return loss(dataclasses.replace(x, head=HOOKED[x.head], teacher_head=HOOKED[x.teacher_head]))


def torch_chunked(chunk_size: int | None, x: Inputs) -> Tensor:
    options = nn.LinearCrossEntropyOptions(**{"batch_chunk_size": chunk_size} if chunk_size else {})
    return F.linear_cross_entropy(x.hidden, x.head.weight, x.labels, options=options)


def cut_cross_entropy(x: Inputs) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x.hidden, x.head.weight, x.labels, impl="torch_compile")


def trl_cross_entropy(x: Inputs) -> Tensor:
    from trl.trainer import utils

    settings = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs",), None, None)
    chunked = utils._ChunkedLogProbFunction.apply
    log_probs = chunked(x.hidden, x.head.weight, None, x.labels.clamp(min=0), *settings)[0]
    return -log_probs[x.labels >= 0].mean()


def trl_kl(x: Inputs) -> Tensor:
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    tensors = (x.hidden, x.teacher_hidden, x.head.weight, x.teacher_head.weight, x.labels >= 0)
    loss = _chunked_divergence_loss(*tensors, 0.0, temperature=TEMPERATURE)[0]
    return loss * TEMPERATURE**2


def our_cross_entropy(chunk_size: int | None, x: Inputs) -> Tensor:
    return fixkit.linear_cross_entropy(x.hidden, x.head.weight, x.labels, chunk_tokens=chunk_size)


def our_kl(chunk_size: int | None, x: Inputs) -> Tensor:
    tensors = (x.hidden, x.head.weight, x.teacher_hidden, x.teacher_head.weight)
    return fixkit.linear_kl_div(*tensors, temperature=TEMPERATURE, chunk_tokens=chunk_size)


def our_log_probs(x: Inputs) -> Tensor:
    return -fixkit.linear_log_probs(x.hidden, x.head.weight, x.labels).mean()


def with_four(cross_entropy: Loss) -> dict[str, Loss]:
    return {"cross-entropy": cross_entropy, "four": partial(four_calls, cross_entropy)}


PLAIN = {
    "cross-entropy": plain_cross_entropy,
    "four": plain_four,
    "log-probs": plain_log_probs,
    "KL": plain_kl,
    "own and KL": by_hand,
}
IMPLEMENTATIONS: dict[str, dict[str, Loss]] = {
    "Plain torch": PLAIN,
    "`F.linear_cross_entropy`": with_four(partial(torch_chunked, None)),
    "`F.linear_cross_entropy`, chunks of 256": with_four(partial(torch_chunked, 256)),
    "Cut Cross-Entropy, `torch_compile`": {"cross-entropy": cut_cross_entropy},
    "TRL": {"cross-entropy": trl_cross_entropy, "KL": trl_kl},
    "fixkit functions": {
        **with_four(partial(our_cross_entropy, None)),
        "log-probs": our_log_probs,
        "KL": partial(our_kl, None),
    },
    "fixkit functions, chunks of 64": {
        "cross-entropy": partial(our_cross_entropy, 64),
        "KL": partial(our_kl, 64),
    },
    "fixkit, the plain code unchanged": {k: partial(deferred, f) for k, f in PLAIN.items()},
}
FP32_ONLY = ("Cut Cross-Entropy", "TRL", "fixkit functions, chunks")

Row = dict[str, tuple[float, float]]
"""For each case, the time over the bare matmuls and the MiB."""


def bare_matmuls(case: Case, x: Inputs) -> Callable[[], None]:
    """The fewest matmuls that the loss needs, whole, into memory that is already there."""
    kept = x.labels >= 0
    hidden, weight = x.hidden.detach()[kept], x.head.weight.detach()
    logits = hidden.new_zeros(len(hidden), case.vocabulary)
    grads = torch.zeros_like(hidden), torch.zeros_like(weight)

    def run() -> None:
        if case.has_teacher:
            torch.mm(x.teacher_hidden, x.teacher_head.weight.T, out=logits)
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grads[0])
        if not case.frozen:
            torch.mm(logits.T, hidden, out=grads[1])

    return run


def measure(case: Case, losses: dict[str, Loss], options: argparse.Namespace) -> Row:
    """Return each implementation's figures. Stop unless all agree on loss and gradients."""
    x = Inputs.make(case, options.device)

    def step(loss: Loss) -> float:
        value = loss(x)
        value.backward()
        return value.item()

    def clear() -> None:
        x.hidden.grad = x.head.weight.grad = None

    def time_run(name: str, run: Callable[[], object]) -> None:
        # One thread's CPU time leaves out the time that other processes take.
        by_cpu_time = options.threads == 1 and options.device == "cpu"
        taken = seconds(run, time.process_time if by_cpu_time else time.perf_counter)
        best[name] = min(best.get(name, math.inf), taken)

    expected, best, mib = None, {}, {}
    tolerance = max(1e-4, 2 * torch.finfo(case.dtype).eps)
    for name, loss in losses.items():
        # This first run also imports and compiles.
        found = [step(loss), *(tensor.grad.double().norm().item() for tensor in x.trained)]
        expected = expected or found
        if not all(map(partial(math.isclose, rel_tol=tolerance), found, expected)):
            sys.exit(f"{name}, {case.name}: loss and gradient norms are {found}, not {expected}.")
        clear()
        peak = peak_above_rest(partial(time_run, name, partial(step, loss)), options.device)
        mib[name] = (peak - sum(tensor.nbytes for tensor in x.trained)) / MIB
        clear()

    runs = {"bare": bare_matmuls(case, x), **{k: partial(step, f) for k, f in losses.items()}}
    for _ in range(options.rounds):
        for name, run in runs.items():
            if name in ("bare", "Plain torch") or best[name] < TOO_SLOW_TO_REPEAT * best["bare"]:
                time_run(name, run)
                clear()
    HOOKED.clear()
    return {name: (best[name] / best["bare"], mib[name]) for name in losses}


def print_table(results: dict[str, Row]) -> None:
    print("| | " + " | ".join(results) + " |\n" + "|---" * (len(results) + 1) + "|")
    for name in IMPLEMENTATIONS:
        found = [of_case.get(name) for of_case in results.values()]
        cells = [f"{one[0]:.2f}x, {one[1]:,.0f} MiB" if one else "" for one in found]
        if any(cells):
            print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def draw(cases: list[Case], results: dict[str, Row], path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        2, len(cases), figsize=(11, 4.5), sharey=True, squeeze=False, layout="constrained"
    )
    names = list(results[cases[0].name])
    colours = ["#1f6fb2" if "fixkit" in name else "#b0b0b0" for name in names]
    measures = [("time / bare matmuls", "%.2f"), ("MiB above inputs and gradients", "%.0f")]
    for index, (label, style) in enumerate(measures):
        for panel, case in zip(panels[index], cases, strict=True):
            values = [results[case.name][name][index] for name in names]
            bars = panel.barh(range(len(names)), values, color=colours)
            panel.bar_label(bars, fmt=style, padding=2)
            panel.set(xlabel=label, xlim=(0, max(values) * 1.25), xticks=[])
            panel.set_title("" if index else f"{case.name}: {case.tokens:,} tokens")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].set_yticks(range(len(names)), [name.replace("`", "") for name in names])
    panels[0, 0].invert_yaxis()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="run only the first table")
    parser.add_argument("--case", default="", help='run the cases with this in "TABLE: CASE"')
    parser.add_argument("--only", default="", help="run the implementations with this in the name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2, help="with 1, time is CPU time")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, help="draw the first table into this image")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    print(f"torch {torch.__version__}, {options.device}, threads: {options.threads}")
    for title, all_cases in list(TABLES.items())[: 1 if options.quick else None]:
        cases = [case for case in all_cases if options.case in f"{title}: {case.name}"]
        results = {}
        for case in cases:
            losses = {
                name: by_kind[case.loss]
                for name, by_kind in IMPLEMENTATIONS.items()
                if case.loss in by_kind and options.only in name
                if case.dtype == torch.float32 or not name.startswith(FP32_ONLY)
            }
            results[case.name] = measure(case, losses, options)
        if results:
            print(f"\n{title}\n")
            print_table(results)
        if results and options.plot and title == "bf16":
            draw(cases, results, options.plot)


if __name__ == "__main__":
    main()
