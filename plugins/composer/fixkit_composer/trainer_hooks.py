"""The event handlers for a Composer ``Trainer``: at this event, call that hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from composer import DataSpec, State

from fixkit import Finding, Run, Session
from fixkit.adapting import Method, Wrapped, can_run_apart
from fixkit_composer import checkpoints, describe, private_api
from fixkit_composer.apart import ApartHooks, can_train_apart
from fixkit_composer.microbatches import extend_data_spec
from fixkit_composer.step_hooks import StepHooks


class TrainerHooks:
    """As in a Composer ``Callback``, each public method handles the event that it is named for.

    It keeps neither the trainer nor its state alive.
    """

    def __init__(self, session: Session, state: State) -> None:
        arguments = private_api.trainer_locals(state, "__init__")
        self._session = session
        self._training = not arguments or describe.will_train(state, arguments)
        self._resuming = bool(arguments.get("load_path") or arguments.get("autoresume"))
        self._tokenizer = describe.tokenizer_of(state.model, arguments.get("train_dataloader"))
        given = arguments.get("train_dataloader")
        self._loaders = [] if given is None else [getattr(given, "dataloader", given)]
        self._model_is_fixed = False
        self._train_loader: object = None
        self._trainer: Callable[[], Any] = lambda: None
        self._step_hooks: StepHooks | None = None
        self._apart = ApartHooks(session.report)
        self._remember_trainer(arguments)

    def init(self, state: State) -> None:
        """Fix the model. Nothing wraps it yet, and the optimizer has no state."""
        run = self._describe(state)
        run.materializes = run.sharding == "fsdp" and not run.wrapped
        self._session.fix(run)
        self._model_is_fixed = True

    def before_load(self, state: State) -> None:
        """Load the shards that FSDP has materialized. A checkpoint may overwrite them next."""
        checkpoints.follow_resumes(self._session, state)
        self._session.fix(self._describe(state), "init")

    def after_load(self, state: State) -> None:
        """Check the weights. Only now is it known whether ``autoresume`` found a checkpoint."""
        self._resuming = state.load_path is not None
        self._install_step_hooks()
        self._session.fix(self._describe(state), "init")

    def fit_start(self, state: State) -> None:
        """Call every hook, since ``fit`` can bring new loaders and another precision."""
        self._training = True
        if (tokenizer := describe.tokenizer_of(state.model, state.dataloader)) is not None:
            self._tokenizer = tokenizer
        self._remember_trainer(private_api.trainer_locals(state, "fit"))
        self._install_step_hooks()

        run = self._describe(state)
        if self._model_is_fixed and state.fsdp_enabled:  # The head and embeddings are sharded.
            self._session.fix(run, "init", "precision")
        else:
            self._session.fix(run)
        self._model_is_fixed, self._train_loader = True, None

        for evaluator in state.evaluators:  # Their workers may start before they are used.
            self._wrap_loader(state, evaluator.dataloader.dataloader, evaluator.dataloader)
        self.epoch_start(state)

        if private_api.oom_hooks_are_unreachable(state):
            self._skip("loss", "auto microbatching", "It is tuned with the full logits.")
        if self._step_hooks is not None:
            run.own_weighting = self._step_hooks.own_weighting()
            self._step_hooks.start(self._session.watch_steps(run))
        else:
            self._skip("loss", "gradient accumulation", "The loss is not token-weighted.")
            self._skip("health", "the training loop", "The first steps are not checked.")
            run.report.publish()
        checkpoints.follow_saves(self._session, state)

    def epoch_start(self, state: State) -> None:
        """Wrap a new loader. A callback, such as llm-foundry's curriculum, may have set one."""
        if state.dataloader is not self._train_loader:
            spec = private_api.train_spec(self._trainer())
            self._wrap_loader(state, state.dataloader, spec, training=True)
            self._train_loader = state.dataloader

    def before_train_batch(self, state: State) -> None:
        """Let automatic microbatching under FSDP see the memory of the chunked loss."""
        private_api.remove_oom_hook_from_head(state)

    def eval_start(self, state: State) -> None:
        """Wrap the loader of the evaluator that starts, during training or outside it."""
        specs = [
            e.dataloader for e in state.evaluators if e.dataloader.dataloader is state.dataloader
        ]
        self._wrap_loader(state, state.dataloader, *specs)

    def eval_standalone_end(self, state: State) -> None:
        """Print the report."""
        self._session.report.publish()

    def predict_start(self, state: State) -> None:
        """Wrap the loader that ``predict`` was given."""
        self._wrap_loader(state, state.dataloader, private_api.predict_spec(state), predicts=True)

    def predict_end(self, state: State) -> None:
        """Print the report."""
        self._session.report.publish()

    def _remember_trainer(self, variables: dict[str, Any]) -> None:
        if self._trainer() is None and (trainer := variables.get("self")) is not None:
            self._trainer = weakref.ref(trainer)

    def _install_step_hooks(self) -> None:
        if self._step_hooks is None and private_api.can_hook_steps(trainer := self._trainer()):
            self._step_hooks = StepHooks(trainer, self._apart)
            if hasattr(trainer, private_api.EVAL_LOOP):
                Wrapped(trainer, private_api.EVAL_LOOP, self._eval_loop)

    def _eval_loop(self, loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return loop(*args, **kwargs)
        except Exception as error:
            self._session.explain(error, lambda: self._describe(self._trainer().state))
            raise

    def _wrap_loader(
        self,
        state: State,
        loader: Any,
        *specs: DataSpec | None,
        training: bool = False,
        predicts: bool = False,
    ) -> None:
        if not self._model_is_fixed:  # The algorithm was added to a trainer that was built already.
            self.init(state)
        run = self._describe(state)
        apart = bool(specs) and None not in specs and not predicts and can_run_apart(run)
        if training:
            apart = apart and self._step_hooks is not None and can_train_apart(state)
        run.model = describe.batch_consumer(run.model)
        if loader is not self._train_loader:  # One that also evaluates keeps its training wrapper.
            self._session.wrap_loader(run, loader, training=training, runs_apart=apart)
        for spec in specs if run.config.collate.enabled else ():
            if spec is None or not private_api.has_default_functions(spec):
                self._skip("collate", "DataSpec", "Composer alone splits nested batches.")
            else:
                extend_data_spec(spec, run.report)
            if spec is not None and not predicts and not run.policy.observes:
                self._apart.follow(spec, state)

    def _describe(self, state: State) -> Run:
        return self._session.describe(
            state.model,
            tokenizer=self._tokenizer,
            datasets=self._loaders,
            training=self._training,
            resuming=self._resuming,
            **describe.run_fields(state),
        )

    def _skip(self, fix: str, part: str, consequence: str) -> None:
        """Warn that a fix cannot reach a part of this version of Composer."""
        if getattr(self._session.config, fix).enabled:
            seen = f"The private API of {part} is not as in {private_api.TESTED}, which is tested."
            self._session.report.add(Finding(fix, "warning", seen, consequence, fix, topic=part))
