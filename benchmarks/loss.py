"""Time and memory of a head and its loss, forward and backward, for each implementation.

    python benchmarks/loss.py [--tokens N] [--seconds N] [--only TEXT] [--plot FILE]

Each one runs in a fresh process. Time is its ratio to the bare matmuls over the label tokens,
timed in turn with it in that process; the best of each counts. Memory is the peak resident size
above the inputs and the gradients.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import MIB, peak_above_rest, seconds
from torch import Tensor, nn

import fixkit

HIDDEN, VOCABULARY, TEMPERATURE = 576, 49_152, 2.0
CE, HALF, KL, BY_HAND = (
    "Cross-entropy",
    "Half the labels ignored",
    "KL, temperature 2",
    "KL by hand plus own loss",
)


@dataclass
class Inputs:
    hidden: Tensor
    head: nn.Linear
    teacher_hidden: Tensor
    teacher_head: nn.Linear
    labels: Tensor

    @staticmethod
    def make(case: str, tokens: int, device: str) -> "Inputs":
        torch.manual_seed(0)
        with torch.device(device):
            heads = [nn.Linear(HIDDEN, VOCABULARY, bias=False) for _ in range(2)]
            labels = torch.randint(VOCABULARY, (tokens,))
            hidden = [3 * torch.randn(tokens, HIDDEN) for _ in range(2)]
        if case == HALF:
            labels[::2] = -100
        teacher = heads[1].requires_grad_(False)
        return Inputs(hidden[0].requires_grad_(), heads[0], hidden[1], teacher, labels)


def plain_cross_entropy(x: Inputs) -> Tensor:
    return F.cross_entropy(x.head(x.hidden), x.labels)


def plain_kl(x: Inputs) -> Tensor:
    student = F.log_softmax(x.head(x.hidden) / TEMPERATURE, -1)
    teacher = F.softmax(x.teacher_head(x.teacher_hidden) / TEMPERATURE, -1)
    return F.kl_div(student, teacher, reduction="batchmean") * TEMPERATURE**2


def by_hand(x: Inputs) -> Tensor:
    logits = x.head(x.hidden)
    own = F.cross_entropy(logits, x.labels)
    teacher = F.softmax(x.teacher_head(x.teacher_hidden) / TEMPERATURE, dim=-1)
    student = F.log_softmax(logits / TEMPERATURE, dim=-1)
    mask = (x.labels >= 0).unsqueeze(-1)
    terms = nn.KLDivLoss(reduction="none")(student, teacher) * mask
    return own + terms.sum() / mask.sum() * TEMPERATURE**2


def deferred(loss: Callable[[Inputs], Tensor], x: Inputs) -> Tensor:
    for head in (x.head, x.teacher_head):
        if fixkit.Session.of(head) is None:
            fixkit.apply(head, {"loss": {"head": ""}, "report": False})
    return loss(x)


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


Cases = dict[str, Callable[[Inputs], Tensor]]


def by_case(
    cross_entropy: Callable[[Inputs], Tensor], *others: Callable[[Inputs], Tensor]
) -> Cases:
    return dict(zip((CE, HALF, KL, BY_HAND), (cross_entropy, cross_entropy, *others), strict=False))


PLAIN = by_case(plain_cross_entropy, plain_kl, by_hand)
IMPLEMENTATIONS: dict[str, Cases] = {
    "Plain torch": PLAIN,
    "`F.linear_cross_entropy`": by_case(partial(torch_chunked, None)),
    "`F.linear_cross_entropy`, chunks of 256": by_case(partial(torch_chunked, 256)),
    "Cut Cross-Entropy, `torch_compile`": by_case(cut_cross_entropy),
    "TRL": by_case(trl_cross_entropy, trl_kl),
    "fixkit functions": by_case(partial(our_cross_entropy, None), partial(our_kl, None)),
    "fixkit functions, chunks of 64": by_case(partial(our_cross_entropy, 64), partial(our_kl, 64)),
    "fixkit, the plain code unchanged": {c: partial(deferred, f) for c, f in PLAIN.items()},
}


def bare_matmuls(case: str, x: Inputs) -> Callable[[], None]:
    """The fewest matmuls that the loss needs, whole, into memory that is already there."""
    kept = x.labels >= 0
    hidden, weight = x.hidden.detach()[kept], x.head.weight.detach()
    logits = hidden.new_zeros(len(hidden), VOCABULARY)
    grads = torch.zeros_like(hidden), torch.zeros_like(weight)

    def run() -> None:
        if case in (KL, BY_HAND):
            torch.mm(x.teacher_hidden, x.teacher_head.weight.T, out=logits)
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grads[0])
        torch.mm(logits.T, hidden, out=grads[1])

    return run


def measure(name: str, case: str, options: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(2)
    x = Inputs.make(case, options.tokens, options.device)
    result = {}

    def clear() -> None:
        x.hidden.grad = x.head.weight.grad = None

    def step() -> None:
        clear()
        loss = IMPLEMENTATIONS[name][case](x)
        loss.backward()
        result["loss"] = loss.item()

    step()  # Imports and compiles.
    result["gradient"] = x.head.weight.grad.double().norm().item()
    clear()
    gradients = x.hidden.nbytes + x.head.weight.nbytes
    ours: list[float] = []
    peak = peak_above_rest(lambda: ours.append(seconds(step)), options.device)
    result["mib"] = (peak - gradients) / MIB
    bare = bare_matmuls(case, x)
    floor = [seconds(bare), seconds(bare)]
    while sum(ours + floor) + ours[-1] < options.seconds:
        ours.append(seconds(step))
        floor.append(seconds(bare))
    result["ratio"] = min(ours) / min(floor)
    return result


def in_fresh_process(name: str, case: str) -> dict[str, float]:
    command = [sys.executable, __file__, *sys.argv[1:], "--one", name, case]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def draw(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 4, figsize=(12, 5.5), sharey=True, layout="constrained")
    names = list(results)
    measures = [("ratio", "time / bare matmuls", "%.2f"), ("mib", "extra memory, MiB", "%.0f")]
    for line, (key, label, style) in zip(panels, measures, strict=True):
        for panel, case in zip(line, PLAIN, strict=True):
            places = [place for place, name in enumerate(names) if case in results[name]]
            values = [results[names[place]][case][key] for place in places]
            colours = ["#1f6fb2" if "fixkit" in names[place] else "#b0b0b0" for place in places]
            panel.bar_label(panel.barh(places, values, color=colours), fmt=style, padding=2)
            panel.set(xlabel=label, xlim=(0, max(values, default=1) * 1.25), xticks=[])
            panel.set_title(case if key == "ratio" else "")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].set_yticks(range(len(names)), [name.replace("`", "") for name in names])
    panels[0, 0].invert_yaxis()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=28, help="how long to time each cell")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--only", default="", help="run the implementations with this in their name"
    )
    parser.add_argument("--plot", type=Path, help="draw the table into this image")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one, options)))
        return

    print(f"torch {torch.__version__}, {options.device}, {options.tokens:,} tokens\n")
    print("| | " + " | ".join(PLAIN) + " |\n" + "|---" * 5 + "|")
    results: dict[str, dict[str, dict[str, float]]] = {}
    first: dict[str, dict[str, float]] = {}
    for name in (name for name in IMPLEMENTATIONS if options.only in name):
        found = results[name] = {
            case: in_fresh_process(name, case) for case in IMPLEMENTATIONS[name]
        }
        for case, result in found.items():
            for key in ("loss", "gradient"):
                expected = first.setdefault(case, result)[key]
                if not math.isclose(result[key], expected, rel_tol=1e-4):
                    sys.exit(f"{name}, {case}: the {key} is {result[key]}, not {expected}.")
        cells = {case: f"{r['ratio']:.2f}x, {r['mib']:,.0f} MiB" for case, r in found.items()}
        print(f"| {name} | " + " | ".join(cells.get(case, "") for case in PLAIN) + " |", flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
