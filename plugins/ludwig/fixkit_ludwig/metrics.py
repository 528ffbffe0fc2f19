"""Ludwig's own metrics of a teacher-forced batch, from one pass over chunks of the logits.

Left alone, each would project the logits again, after the update, which would copy the head.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from ludwig.modules import metric_modules
from ludwig.modules.metric_registry import get_metric_tensor_input
from torch import Tensor

from fixkit.adapting import Wrapped
from fixkit_ludwig import seams
from fixkit_ludwig.batches import IGNORED
from fixkit_ludwig.patching import stock_view

_LOSS = metric_modules.NextTokenSoftmaxCrossEntropyMetric
_PERPLEXITY = metric_modules.PerplexityMetric
_NEXT_PERPLEXITY = metric_modules.NextTokenPerplexityMetric


def are_known(feature: Any) -> bool:
    """Whether ``scores`` covers every metric of ``feature`` that reads the vocabulary axis."""
    return type(feature.eval_loss_metric) is _LOSS and all(
        type(metric) in (_LOSS, _PERPLEXITY, _NEXT_PERPLEXITY)
        or get_metric_tensor_input(name) not in ("logits", "probabilities")
        for name, metric in seams.metrics_of(feature).items()
    )


@torch.no_grad()
def scores(
    logits: Tensor, labels: Tensor, chunk: int | None, *, every_token: bool
) -> tuple[Tensor, Tensor]:
    """Return the predictions ``[B, S]``, and three sums with the counts of their terms ``[3, 2]``.

    The sums are the loss, and the logarithms of ``next_token_perplexity`` and ``perplexity``. As in
    Ludwig, both perplexities take probabilities for logits, and the second does not shift.

    Args:
        logits: ``[B, S, V]``, deferred or not.
        labels: ``[B, S]``.
        chunk: The most tokens that may be read at once, if that is set.
        every_token: Whether to predict where no metric looks. If not, the prediction there is 0.
    """
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    wanted = torch.stack([following, following, labels], dim=-1).flatten(0, 1)
    counted = wanted != IGNORED
    needed = counted.any(-1)
    flat = logits.detach().flatten(0, 1)
    chunk = chunk or (256 if logits.device.type == "cpu" else 1024)
    buffer = labels.new_empty((min(chunk, len(flat)), flat.shape[1]), dtype=torch.float32)
    predictions = labels.new_zeros(len(flat))
    terms = torch.zeros_like(wanted, dtype=torch.float32)

    for rows in needed.nonzero()[:, 0].split(chunk):
        values = buffer[: len(rows)].copy_(flat[rows])
        top, predictions[rows] = values.max(-1)
        columns = wanted[rows].clamp(min=0)
        shifted = values.sub_(top[:, None]).gather(1, columns[:, :1])
        total = values.exp_().sum(-1, keepdim=True)
        picked = values.div_(total).gather(1, columns[:, 1:])
        again = values.exp_().sum(-1, keepdim=True)
        terms[rows] = torch.cat([total.log() - shifted, again.log() - picked], dim=1)
    for rows in (~needed).nonzero()[:, 0].split(chunk) if every_token else ():
        predictions[rows] = buffer[: len(rows)].copy_(flat[rows]).argmax(-1)
    sums = torch.where(counted, terms, 0).sum(0)
    return predictions.view_as(labels), torch.stack([sums, counted.sum(0)], dim=1)


def update(llm: Any, feature: Any, outputs: dict[str, Any]) -> None:
    """Do what ``LLM.update_metrics`` does, with the result of ``scores`` for the logits."""
    sums = outputs["scores"]
    loss, next_token, _ = sums[:, 0] / sums[:, 1]
    others = {}
    for name, metric in seams.metrics_of(feature).items():
        if type(metric) is _LOSS:
            _record(metric, loss)
        elif type(metric) is _NEXT_PERPLEXITY:
            _record(metric, next_token.exp())
        elif type(metric) is _PERPLEXITY:
            # An update with no target marks the metric as used, and drops its cached value.
            nothing = torch.full((1, 1), IGNORED, device=sums.device)
            metric.to(sums.device).update(sums.new_zeros(1, 1, 1), nothing)
            metric.total_log_probs += sums[2, 0]
            metric.count += sums[2, 1]
        else:
            others[name] = metric
    view = stock_view(feature, **seams.only_metrics(others))
    view.update_metrics(outputs["labels"], outputs, llm.tokenizer)
    llm.eval_loss_metric.to(sums.device).update(feature.loss.weight * loss)
    llm.eval_additional_losses_metrics.update(sum(llm.losses()))


def _record(metric: Any, value: Tensor) -> None:
    with Wrapped(metric, "get_current_value", lambda *_: value):
        metric.to(value.device).update(None, None)
