"""The callback. Every way of turning fixkit on for a ``Trainer`` ends in one of these."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fixkit import FixkitError, Report, Session
from fixkit.adapting import is_spawning
from fixkit_lightning import checkpoints, seams, spawn
from fixkit_lightning.choice import Request, choose
from fixkit_lightning.packages import callback_classes, is_a
from fixkit_lightning.trainer import Timetable, is_too_late

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Under Fabric the user calls hooks of these names, with any arguments.
    _bases = callback_classes()
    _hooks = [name for name in dir(_bases[0]) if name.startswith("on_") or name == "teardown"]
    _Callback = type("_Callback", _bases, dict.fromkeys(_hooks, lambda *args, **kwargs: None))


class FixKit(_Callback):
    """Turns fixkit on for a ``Trainer`` or a ``Fabric``, of ``lightning`` or ``pytorch_lightning``.

    Each keyword is a section of the config. With none, ``fixkit.load_config()`` finds the config.
    """

    _used: Session | None = None
    _parent: spawn.Parent | None = None

    # The sections are spelt out so that LightningCLI takes them as init_args.
    def __init__(
        self,
        *,
        init: Any = None,
        tokenizer: Any = None,
        precision: Any = None,
        loss: Any = None,
        collate: Any = None,
        health: Any = None,
        report: Any = None,
        **sections: Any,
    ) -> None:
        sections.update(init=init, tokenizer=tokenizer, precision=precision, loss=loss)
        sections.update(collate=collate, health=health, report=report)
        config = {name: value for name, value in sections.items() if value is not None}
        self._request = Request(Session(config or None), explicit=bool(config))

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
        """Start the timetable, once however many of these the trainer has."""
        if not is_a(trainer, "Trainer"):
            return
        callbacks = [each for each in trainer.callbacks if isinstance(each, FixKit)]
        if self is not callbacks[0]:
            return
        requests = [callback._request for callback in callbacks]
        parent = self._parent or spawn.Parent.of(pl_module)
        session = choose(requests, parent.session)
        for callback in callbacks:
            callback._used = session
        checkpoints.keep_clean(trainer.strategy)
        keeps_weights = self._parent is not None and parent.has_loaded(session)
        Timetable(trainer, session, requests, keeps_weights=keeps_weights)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric's first call to a callback. Its entry point should have attached by now."""
        from fixkit_lightning.fabric import attach_late

        attach_late(fabric, self._request, module)

    def __getstate__(self) -> dict[str, Any]:
        trainer = seams.launching_trainer() if is_spawning() else None
        parent = None if trainer is None else spawn.Parent.of(trainer.lightning_module)
        return {**vars(self), "_parent": parent}


def bound_to(session: Session | None) -> FixKit:
    """Return a callback for a session that exists, or for whichever the run turns out to have."""
    callback = FixKit.__new__(FixKit)
    callback._request = Request(session)
    return callback


def requests_among(callbacks: list[Any]) -> list[Request]:
    """Return what the ``FixKit`` callbacks ask for."""
    return [callback._request for callback in callbacks if isinstance(callback, FixKit)]


def attach(trainer: Any, session: Session) -> None:
    """Do ``fixkit.apply`` for a trainer."""
    if is_too_late(trainer):
        raise FixkitError(
            "fixkit.apply came after this Trainer had started. Call it before fit, or return "
            "fixkit_lightning.FixKit() from the module's configure_callbacks."
        )
    add_to_trainer(trainer, session)


def add_to_trainer(trainer: Any, session: Session, *, first: bool = True) -> None:
    """Give the trainer a callback for ``session``. The first with a config of its own counts."""
    if all(request.session is not session for request in requests_among(trainer.callbacks)):
        callbacks = list(trainer.callbacks)  # The list may be the user's.
        ours = [index + 1 for index, each in enumerate(callbacks) if isinstance(each, FixKit)]
        callbacks.insert(0 if first else max(ours, default=0), bound_to(session))
        trainer.callbacks = callbacks
