"""Composer: under accumulate_train_batch_on_tokens=True, count only the tokens that have a label.

A DataSpec that gives a count of "loss_generating" tokens itself is left alone.

Left to fixkit: the default, which weights microbatches by their samples; batches with no "labels".
"""

from collections.abc import Mapping
from unittest import mock

from composer import Trainer

unpatched = Trainer._train_microbatches


def _train_microbatches(self, microbatches, *args, **kwargs):
    spec = self._train_data_spec
    has_labels = all(isinstance(batch, Mapping) and "labels" in batch for batch in microbatches)
    on_tokens = self.accumulate_train_batch_on_tokens and has_labels
    if not on_tokens or isinstance(spec._get_num_tokens_in_batch(microbatches[0]), dict):
        return unpatched(self, microbatches, *args, **kwargs)
    count = spec.get_num_tokens_in_batch
    shift = int(getattr(self._original_model, "shift_labels", False))

    def count_tokens(batch, token_type="total"):
        if token_type != "loss_generating":
            return count(batch, token_type)
        label_tokens = float(batch["labels"][..., shift:].ne(-100).sum())
        return max(label_tokens, 1e-9)  # Composer divides by the sum.

    with mock.patch.object(spec, "get_num_tokens_in_batch", count_tokens):
        return unpatched(self, microbatches, *args, **kwargs)


PATCHES = [mock.patch.object(Trainer, "_train_microbatches", _train_microbatches)]
