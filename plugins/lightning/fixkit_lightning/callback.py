"""The callback. Every way of turning fixkit on for a ``Trainer`` ends in one of these."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from fixkit import Finding, FixkitError, Report, Session
from fixkit.adapting import Method, Wrapped, is_spawning
from fixkit_lightning import checkpoints, describe, private_api, saved_weights, spawn
from fixkit_lightning.choice import Request, Requester, choose, is_among, requests_among
from fixkit_lightning.fabric import attach_late
from fixkit_lightning.packages import callback_classes, is_a
from fixkit_lightning.trainer import TrainerHooks, is_too_late

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Under Fabric the user calls hooks of these names, with any arguments.
    _bases = callback_classes()
    _hooks = [name for name in dir(_bases[0]) if name.startswith("on_") or name == "teardown"]
    _Callback = type("_Callback", _bases, dict.fromkeys(_hooks, lambda *args, **kwargs: None))


class FixKit(_Callback, Requester):
    """Turns fixkit on for a ``Trainer`` or a ``Fabric``, of ``lightning`` or ``pytorch_lightning``.

    Each keyword is a section of the config. With none, ``fixkit.load_config()`` finds the config.
    """

    _used: Session | None = None
    _parent: spawn.Parent | None = None

    # The sections are spelt out so that LightningCLI takes them as init_args.
    def __init__(
        self,
        *,
        mode: str | None = None,
        strict: bool | None = None,
        init: Any = None,
        tokenizer: Any = None,
        precision: Any = None,
        loss: Any = None,
        collate: Any = None,
        health: Any = None,
        checkpoint: Any = None,
        report: Any = None,
        **sections: Any,
    ) -> None:
        sections.update(init=init, tokenizer=tokenizer, precision=precision, loss=loss)
        sections.update(collate=collate, health=health, report=report, mode=mode, strict=strict)
        sections.update(checkpoint=checkpoint)
        config = {name: value for name, value in sections.items() if value is not None}
        self._request = Request(Session(config or None), is_callback=True)

    @property
    def report(self) -> Report:
        """What each fix saw and did. It goes on collecting findings while the run lasts."""
        session = self._used or self._request.session
        if session is None:
            self._request = Request(session := Session())
        return session.report

    @property
    def state_key(self) -> str:
        """Lightning refuses two with one key if its two packages differ in version."""
        return f"FixKit{id(self)}"

    def setup(self, trainer: Any = None, pl_module: Any = None, stage: str = "") -> None:
        """Install the event handlers, once however many of these the trainer has."""
        if not is_a(trainer, "Trainer"):
            return
        callbacks = [each for each in trainer.callbacks if isinstance(each, FixKit)]
        if self is not callbacks[0]:
            return
        requests = requests_among(callbacks)
        parent = self._parent or spawn.Parent.of(pl_module)
        session = choose(requests, parent.request)
        for callback in callbacks:
            callback._used = session
        checkpoints.keep_clean(trainer.strategy, saved_weights.on_save(session, trainer.strategy))
        keeps_weights = self._parent is not None and parent.has_loaded(session)
        TrainerHooks(trainer, session, requests, keeps_weights=keeps_weights)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric's first call to a callback. Its entry point should have attached by now."""
        attach_late(fabric, self._request, module)

    def __getstate__(self) -> dict[str, Any]:
        trainer = private_api.launching_trainer() if is_spawning() else None
        parent = None if trainer is None else spawn.Parent.of(trainer.lightning_module)
        return {**vars(self), "_parent": parent}


def callback_for(request: Request) -> FixKit:
    """Return a callback for a session that exists, or for whichever the run turns out to have."""
    callback = FixKit.__new__(FixKit)
    callback._request = request
    return callback


def attach_to_trainer(trainer: Any, request: Request) -> None:
    """Do ``fixkit.apply`` for a trainer."""
    if is_too_late(trainer):
        seen = "fixkit.apply came after this Trainer had started."
        done = (
            "Call it before fit, or return fixkit_lightning.FixKit() from the module's "
            "configure_callbacks."
        )
        if request.session is None or not request.session.report.policy.observes:
            raise FixkitError(f"{seen} {done}")
        request.session.report.add(Finding("health", "warning", seen, done, "health"))
        return
    _add_callback(trainer, request, position=0)


def attach_to_module(module: Any, session: Session) -> bool:
    """Do ``fixkit.apply`` for a ``LightningModule``: any trainer that runs it gets the callback.

    Returns:
        Whether the fixes must wait for ``configure_model`` to build the model, or to shard it.
    """
    wrapper = functools.partial(_configure_callbacks, module, Request(session))
    Wrapped(module, "configure_callbacks", wrapper, travels=True)
    if (trainer := _trainer_of(module)) is not None and is_too_late(trainer):
        seen = "fixkit.apply came after the Trainer had started: its loaders and steps go unseen."
        for fix in ("collate", "health"):
            session.report.add(Finding(fix, "warning", seen, "Call it before fit.", fix))
        return False
    return describe.overrides(module, "configure_model") and not describe.is_materialized(module)


def _configure_callbacks(module: Any, request: Request, configure: Method) -> Any:
    own = configure()
    if (trainer := _trainer_of(module)) is not None:
        # It goes after the others: in a spawned worker, only they know of the parent.
        ends = [i + 1 for i, each in enumerate(trainer.callbacks) if isinstance(each, FixKit)]
        _add_callback(trainer, request, position=max(ends, default=0))
    return own


def _add_callback(trainer: Any, request: Request, position: int) -> None:
    if not is_among(request, requests_among(trainer.callbacks)):
        callbacks = list(trainer.callbacks)  # The list may be the user's.
        callbacks.insert(position, callback_for(request))
        trainer.callbacks = callbacks


def _trainer_of(module: Any) -> Any:
    try:
        trainer = module.trainer
    except RuntimeError:
        return None
    return trainer if is_a(trainer, "Trainer") else None  # Fabric gives it a shim.
