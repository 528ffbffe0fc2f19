"""Ludwig: make an optimizer step on an epoch's last microbatch, so that no gradient is dropped.

As at a checkpoint, that short update is divided by the full number of accumulation steps.

Left to fixkit: making it a full mean, where microbatches are weighted by their label tokens.
"""

from unittest import mock

from ludwig.trainers.trainer import Trainer

unpatched = Trainer._train_loop


def _train_loop(self, batcher, progress_tracker, *args, **kwargs):
    train_step = self.train_step

    def step(inputs, targets, should_step=True, **options):
        is_last = batcher.last_batch() or progress_tracker.steps + 1 >= self.total_steps
        return train_step(inputs, targets, should_step=should_step or is_last, **options)

    with mock.patch.object(self, "train_step", step):
        return unpatched(self, batcher, progress_tracker, *args, **kwargs)


PATCHES = [mock.patch.object(Trainer, "_train_loop", _train_loop)]
