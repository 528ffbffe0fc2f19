"""Chooses the microbatches whose loss is read, to see whether it is finite."""

from torch import Tensor

from fixkit.common.host_sync import PendingRead, needs_sync

_INTERVAL = 10  # In microbatches, since some loops report no update while a scaler skips them.


class LossSampler:
    """Picks the first losses, and then one in ten.

    On an accelerator the tenth would cost a host sync. There the ninth comes to the host with the
    step's next sync, and the tenth is picked only if that one was not finite.
    """

    def __init__(self) -> None:
        self._count = 0
        self._ninth: PendingRead | None = None

    def is_due(self, loss: object) -> bool:
        """Call once for each microbatch."""
        self._count += 1
        ninth, self._ninth = self._ninth, None
        if (self._count + 1) % _INTERVAL == 0 and isinstance(loss, Tensor) and needs_sync(loss):
            self._ninth = PendingRead(loss.detach().isfinite().all())
        if self._count % _INTERVAL:
            return self._count < _INTERVAL
        return ninth is None or not ninth.result()
