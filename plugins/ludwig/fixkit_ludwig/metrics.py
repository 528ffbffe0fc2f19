"""Ludwig's own metrics of a teacher-forced batch, from one pass over chunks of the logits.

Otherwise each metric would compute the logits again after the optimizer step, which needs a copy of
the head's weight from before that step.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from ludwig.modules import metric_modules
from ludwig.modules.metric_registry import get_metric_tensor_input
from torch import Tensor

from fixkit.adapting import Wrapped
from fixkit_ludwig import private_api
from fixkit_ludwig.patching import unpatched_view
from fixkit_ludwig.token_ids import IGNORE_INDEX

_LOSS = metric_modules.NextTokenSoftmaxCrossEntropyMetric
_PERPLEXITY = metric_modules.PerplexityMetric
_NEXT_PERPLEXITY = metric_modules.NextTokenPerplexityMetric


def can_chunk(feature: Any) -> bool:
    """Whether ``scores`` covers every metric of ``feature`` that reads the vocabulary axis."""
    return type(feature.eval_loss_metric) is _LOSS and all(
        type(metric) in (_LOSS, _PERPLEXITY, _NEXT_PERPLEXITY)
        or get_metric_tensor_input(name) not in ("logits", "probabilities")
        for name, metric in private_api.metrics_of(feature).items()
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
    next_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    all_labels = torch.stack([next_labels, next_labels, labels], dim=-1).flatten(0, 1)
    counted = all_labels != IGNORE_INDEX
    needed = counted.any(-1)
    flat = logits.detach().flatten(0, 1)
    chunk = chunk or (256 if logits.device.type == "cpu" else 1024)
    buffer = labels.new_empty((min(chunk, len(flat)), flat.shape[1]), dtype=torch.float32)
    predictions = labels.new_zeros(len(flat))
    terms = torch.zeros_like(all_labels, dtype=torch.float32)

    for tokens in needed.nonzero()[:, 0].split(chunk):
        values = buffer[: len(tokens)].copy_(flat[tokens])
        top, predictions[tokens] = values.max(-1)
        columns = all_labels[tokens].clamp(min=0)
        shifted = values.sub_(top[:, None]).gather(1, columns[:, :1])
        total = values.exp_().sum(-1, keepdim=True)
        picked = values.div_(total).gather(1, columns[:, 1:])
        again = values.exp_().sum(-1, keepdim=True)
        terms[tokens] = torch.cat([total.log() - shifted, again.log() - picked], dim=1)
    for tokens in (~needed).nonzero()[:, 0].split(chunk) if every_token else ():
        predictions[tokens] = buffer[: len(tokens)].copy_(flat[tokens]).argmax(-1)
    sums = torch.where(counted, terms, 0).sum(0)
    return predictions.view_as(labels), torch.stack([sums, counted.sum(0)], dim=1)


def update(llm: Any, feature: Any, outputs: dict[str, Any]) -> None:
    """Do what ``LLM.update_metrics`` does, with the result of ``scores`` for the logits."""
    sums = outputs["scores"]
    loss, next_token, _ = sums[:, 0] / sums[:, 1]
    others = {}
    for name, metric in private_api.metrics_of(feature).items():
        if type(metric) is _LOSS:
            _record(metric, loss)
        elif type(metric) is _NEXT_PERPLEXITY:
            _record(metric, next_token.exp())
        elif type(metric) is _PERPLEXITY:
            # An update with no label token marks the metric as used, and drops its cached value.
            nothing = torch.full((1, 1), IGNORE_INDEX, device=sums.device)
            metric.to(sums.device).update(sums.new_zeros(1, 1, 1), nothing)
            metric.total_log_probs += sums[2, 0]
            metric.count += sums[2, 1]
        else:
            others[name] = metric
    view = unpatched_view(feature, **private_api.only_metrics(others))
    view.update_metrics(outputs["labels"], outputs, llm.tokenizer)
    llm.eval_loss_metric.to(sums.device).update(feature.loss.weight * loss)
    llm.eval_additional_losses_metrics.update(sum(llm.losses()))


def _record(metric: Any, value: Tensor) -> None:
    with Wrapped(metric, "get_current_value", lambda *_: value):
        metric.to(value.device).update(None, None)
