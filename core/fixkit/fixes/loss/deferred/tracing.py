"""What a head's hook does while ``torch.compile`` traces it. None of this breaks the graph."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

import torch

from fixkit.fixes.loss.deferred.reporting import HeadReporter, Stage

_reporters: weakref.WeakValueDictionary[str, HeadReporter] = weakref.WeakValueDictionary()
"""By key, since a function that runs while ``torch.compile`` traces takes only constants."""

_calls: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


def key_of(reporter: HeadReporter) -> str:
    """Return the constant by which the other functions find ``reporter``."""
    _reporters[key := str(id(reporter))] = reporter
    return key


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def count_call(key: str) -> int:
    """Return how often the graph that is being traced has called the head, this call included."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        calls = _calls.setdefault(InstructionTranslator.current_tx(), Counter())
    except (AttributeError, TypeError):  # torch.export runs the model with no such tracer.
        return 1
    calls[key] += 1
    return calls[key]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_large(key: str) -> bool:
    """Record that a training step has large logits."""
    if not (reporter := _reporters[key]).is_large:
        reporter.is_large = True
        reporter.report()
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note(key: str, stage: int, reason: str, with_grad: bool) -> bool:
    """``HeadReporter.note``. Under ``torch.compile`` it runs while tracing, and breaks no graph."""
    _reporters[key].note(Stage(stage), reason, with_grad=with_grad)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_graph(key: str, with_grad: bool, is_cpu: bool) -> bool:
    """Runs while ``torch.compile`` traces. Deferring breaks the graph, which may be forbidden."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    reporter = _reporters[key]
    try:
        tracer = InstructionTranslator.current_tx()
        is_fullgraph = tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    except AttributeError:  # torch.export runs the model with no such tracer.
        is_fullgraph = True
    if is_fullgraph:
        reason = "it is compiled with fullgraph=True or exported"
        reporter.note(Stage.FULL, reason, with_grad=with_grad)
    elif not is_cpu and _makes_cuda_graphs(tracer.output.compiler_fn):
        # Such a graph holds the weight's address, which copy-on-write can change.
        reason = "it is compiled into CUDA graphs, as by mode='reduce-overhead'"
        reporter.note(Stage.FULL, reason, with_grad=with_grad)
        return False
    elif reporter.policy.observes and with_grad:  # Another graph would round in another way.
        reporter.would_defer(f"{reporter.name} makes more than a chunk of logits in training.")
    return not (is_fullgraph or reporter.policy.observes)


def _makes_cuda_graphs(backend: Any) -> bool:
    """Dynamo's wrapper shows the name and the options of the backend inside it."""
    name = str(getattr(backend, "_compiler_name", ""))
    options: dict[str, Any] = getattr(backend, "get_compiler_config", dict)() or {}
    return "cudagraphs" in name or bool(options.get("triton.cudagraphs"))
