"""The timetable for a Composer ``Trainer``: at this event, call that hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from composer import DataSpec, Event, State

from fixkit import Finding, Run, Session
from fixkit_composer import facts, seams
from fixkit_composer.batches import teach_to_split
from fixkit_composer.steps import StepCalls


class Timetable:
    """One trainer's moments. It keeps neither the trainer nor its state alive."""

    def __init__(self, session: Session, state: State) -> None:
        arguments = seams.running(state, "__init__")
        self._session = session
        self._training = not arguments or facts.will_train(state, arguments)
        self._resuming = bool(arguments.get("load_path") or arguments.get("autoresume"))
        self._tokenizer = facts.tokenizer_of(state.model, arguments.get("train_dataloader"))
        self._prepared = False
        self._train_loader: object = None
        self._trainer: Callable[[], Any] = lambda: None
        self._calls: StepCalls | None = None
        self._find_trainer(arguments)

    def prepare(self, state: State) -> None:
        """Nothing wraps the model yet, and the optimizer has no state."""
        run = self._describe(state)
        run.materializes = run.sharding == "fsdp" and not run.wrapped
        self._session.fix(run)
        self._prepared = True

    def before_load(self, state: State) -> None:
        """FSDP has given the shards memory. A checkpoint comes next, and overrides them."""
        self._session.fix(self._describe(state), "init")

    def after_load(self, state: State) -> None:
        """Only now is it known whether ``autoresume`` has found a checkpoint."""
        self._resuming = state.load_path is not None
        self._follow_steps()
        self._session.fix(self._describe(state), "init")

    def fit_start(self, state: State) -> None:
        """``fit`` can bring new loaders and another precision."""
        self._training = True
        if (tokenizer := facts.tokenizer_of(state.model, state.dataloader)) is not None:
            self._tokenizer = tokenizer
        self._find_trainer(seams.running(state, "fit"))
        self._follow_steps()
        run = self._describe(state)
        settled = self._prepared and state.fsdp_enabled  # Neither head nor embeddings can change.
        self._session.fix(run, *("init", "precision") if settled else ())
        self._prepared, self._train_loader = True, None
        for evaluator in state.evaluators:  # Their workers may start before they are used.
            self._wrap(state, evaluator.dataloader.dataloader, evaluator.dataloader)
        self.epoch_start(state)
        if seams.hides_sync_hooks(state):
            self._step_aside("loss", "The search for a microbatch size sees the full logits.")
        if self._calls is not None:
            self._calls.start(self._session.watch_steps(run))
        else:
            self._step_aside("loss", "Microbatches are not weighted by their targets.")
            self._step_aside("health", "The first steps are not checked.")
            run.report.publish()

    def epoch_start(self, state: State) -> None:
        """A callback, such as llm-foundry's curriculum, may have brought another loader."""
        if state.dataloader is not self._train_loader:
            self._wrap(state, state.dataloader, seams.train_spec(self._trainer()), training=True)
            self._train_loader = state.dataloader

    def before_train_batch(self, state: State) -> None:
        """The search for a microbatch size under FSDP must see the memory that chunks need."""
        seams.take_sync_hook_off_head(state)

    def eval_start(self, state: State) -> None:
        """One evaluator starts, during training or outside it."""
        specs = [
            e.dataloader for e in state.evaluators if e.dataloader.dataloader is state.dataloader
        ]
        self._wrap(state, state.dataloader, *specs)

    def predict_start(self, state: State) -> None:
        """``predict`` has its loader."""
        self._wrap(state, state.dataloader, seams.predict_spec(state))

    def publish(self, state: State) -> None:
        """Every fix has met a batch."""
        self._session.report.publish()

    def _find_trainer(self, variables: dict[str, Any]) -> None:
        if self._trainer() is None and (trainer := variables.get("self")) is not None:
            self._trainer = weakref.ref(trainer)

    def _follow_steps(self) -> None:
        if self._calls is None and seams.can_follow_steps(trainer := self._trainer()):
            self._calls = StepCalls(trainer)

    def _wrap(
        self, state: State, loader: Any, *specs: DataSpec | None, training: bool = False
    ) -> None:
        if not self._prepared:  # The algorithm was added to a trainer that was built already.
            self.prepare(state)
        run = self._describe(state)
        run.model = facts.batch_reader(run.model)
        if loader is not self._train_loader:  # One that also evaluates keeps its guard.
            self._session.wrap_loader(run, loader, training=training)
        for spec in specs if run.config.collate.enabled else ():
            if spec is None or not seams.shows_defaults(spec):
                self._step_aside("collate", "Nested batches are split as Composer splits them.")
            else:
                teach_to_split(spec, run.report)

    def _describe(self, state: State) -> Run:
        return self._session.describe(
            state.model,
            tokenizer=self._tokenizer,
            training=self._training,
            resuming=self._resuming,
            **facts.of_state(state),
        )

    def _step_aside(self, fix: str, consequence: str) -> None:
        if getattr(self._session.config, fix).enabled:
            seen = f"This trainer's private names are not those of {seams.TESTED}, which is tested."
            self._session.report.add(Finding(fix, "warning", seen, consequence, fix))


MOMENTS: dict[Event, Callable[[Timetable, State], None]] = {
    Event.INIT: Timetable.prepare,
    Event.BEFORE_LOAD: Timetable.before_load,
    Event.AFTER_LOAD: Timetable.after_load,
    Event.FIT_START: Timetable.fit_start,
    Event.EPOCH_START: Timetable.epoch_start,
    Event.BEFORE_TRAIN_BATCH: Timetable.before_train_batch,
    Event.EVAL_START: Timetable.eval_start,
    Event.PREDICT_START: Timetable.predict_start,
    Event.EVAL_STANDALONE_END: Timetable.publish,
    Event.PREDICT_END: Timetable.publish,
}
