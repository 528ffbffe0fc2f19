"""A small trainer that knows nothing of fixkit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader


@dataclass(eq=False)
class Loop:
    model: torch.nn.Module
    loader: DataLoader[Any]
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any, Any], torch.Tensor]
    scaler: torch.amp.GradScaler
    accumulate: int = 1
    clip: float | None = None
    tokenizer: Any = None
    callbacks: list[Any] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def fit(self, updates: int, checkpoint: str | None = None) -> None:
        self.call("on_setup", checkpoint is not None)
        if checkpoint is not None:
            saved = torch.load(checkpoint)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.losses = saved["losses"]
        self.call("on_start")
        try:
            while len(self.losses) < updates:
                batches = iter(self.loader)
                while len(self.losses) < updates and (
                    window := [*islice(batches, self.accumulate)]
                ):
                    self.update(window)
        except Exception as error:
            self.call("on_error", error)
            raise
        finally:
            self.call("on_end")

    def update(self, window: list[Any]) -> None:
        for index, batch in enumerate(window, 1):
            loss = self.loss(self.model, batch)
            for callback in self.callbacks:
                loss = callback.on_loss(self, loss, index == len(window))
            self.scaler.scale(loss / self.accumulate).backward()
            self.call("on_gradients")
        self.scaler.unscale_(self.optimizer)
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        self.call("on_update")

    def save(self, path: str) -> None:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save({**state, "losses": self.losses}, path)

    def call(self, event: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *args)
