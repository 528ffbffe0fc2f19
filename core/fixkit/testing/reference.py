"""What a job should give: a plain loop, in which each update is one large batch."""

import torch

from fixkit.testing import samples
from fixkit.testing.job import Job, Outcome


def plain_loop(job: Job, ranks: int = 1) -> Outcome:
    size = job.batch_size * job.accumulate * ranks
    batches = [job.rows[start : start + size] for start in range(0, len(job.rows), size)]
    optimizer = job.make_optimizer(job.model.parameters())
    losses = []
    for step in range(job.steps):
        batch = samples.pad(batches[step % len(batches)])
        loss = job.loss(job.model, batch) if job.loss else job.model(**batch).loss
        loss.backward()
        if job.clip:
            torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Outcome(losses, job.model.state_dict())
