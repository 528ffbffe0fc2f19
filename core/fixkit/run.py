"""A training run in neutral terms: what an adapter tells the fixes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fixkit.report.policy import Policy

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fixkit.config.section import Sections
    from fixkit.report.report import Report

Sharding = Literal["none", "ddp", "fsdp", "deepspeed"]


@dataclass(kw_only=True)
class Run:
    """What is known about a run at the moment that a hook is called.

    Attributes:
        model: The user's model, without a DDP or ``torch.compile`` wrapper.
        name: Empty for the model that the run is about. For a companion, such as a teacher, what
            the report calls it.
        companions: The run's other models, each with its name.
        config: The ``Config`` in force.
        report: Where the fixes record what they saw and did.
        tokenizer: The model's tokenizer, if the adapter or the user named one.
        datasets: The run's data sets or loaders, as far as they are known yet.
        needs: Keys of the tokenizer fix without whose change the framework itself would raise.
        decided_masks: The loss-mask columns that the trainer's own code names, and so decides on.
        training: Whether the model will be trained. None for a bare module, where only its mode
            and ``requires_grad`` can tell.
        scaler: Whether a gradient scaler will unscale the gradients. None if unknown.
        device: The device that the trainer will move the model to. None if it stays where it is.
        autocast: The dtype that the trainer autocasts to, if any.
        optimizers: The optimizers that already exist.
        optimizer_class: The class of the optimizer that the trainer will build, if it is known.
        optimizer_options: Those of its keyword arguments that are known, such as ``eps``.
        unscales: Whether the trainer calls the scaler's ``unscale_`` itself, as clipping needs.
        sharding: How the model is, or will be, spread over ranks.
        wrapped: Whether that has happened already, so that parameters must stay as they are.
        materializes: Whether the framework has yet to materialize meta tensors, as FSDP does. If
            so, the adapter calls the init fix again once it has, before any checkpoint is read.
        rank: This process's global rank.
        resuming: Whether a checkpoint will replace the weights.
        train_data: While the collate hook is called for a training loader, its data set.
        runs_apart: While the collate hook is called, whether the adapter can run the parts of a
            ``SplitBatch`` from this loader one after another.
        own_loss: Whether each batch goes unchanged to the transformers model's ``forward``, and the
            loss that it returns is the one trained.
        own_weighting: The user's setting of the trainer that decides how microbatches and ranks are
            weighted, as the report should name it. Empty if there is none.
        manual_loop: Whether the script divides its own losses, and decides when to step. Each
            ``Microbatch`` then has the ``share`` 1 or None, and its ``last`` means nothing.
        called_again: The stages whose fixes should do nothing in this call. The adapter calls them
            again once it knows more, such as the optimizers, unless they turn out not to apply.
    """

    model: nn.Module
    name: str = ""
    companions: Sequence[tuple[str, nn.Module]] = ()
    config: Sections
    report: Report
    tokenizer: Any = None
    datasets: Sequence[Any] = ()
    needs: Sequence[str] = ()
    decided_masks: Sequence[str] = ()
    training: bool | None = None
    scaler: bool | None = None
    device: torch.device | None = None
    autocast: torch.dtype | None = None
    optimizers: Sequence[torch.optim.Optimizer] = ()
    optimizer_class: type | None = None
    optimizer_options: Mapping[str, Any] | None = None
    unscales: bool = False
    sharding: Sharding = "none"
    wrapped: bool = False
    materializes: bool = False
    rank: int = 0
    resuming: bool = False
    train_data: Any = None
    runs_apart: bool = False
    own_loss: bool = False
    called_again: Sequence[str] = ()
    own_weighting: str = ""
    manual_loop: bool = False

    @property
    def policy(self) -> Policy:
        """What the fixes may do to this run."""
        return Policy.of(self.config)
