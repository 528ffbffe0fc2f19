"""The event handlers for a ``LudwigModel``: what is patched during each of its calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fixkit import Finding, FixkitError, Session
from fixkit.adapting import Wrapped
from fixkit_ludwig import findings, llm_hooks, modes, peft_adapters, private_api
from fixkit_ludwig.patching import Overrides
from fixkit_ludwig.preprocessing import BaseModelInfo, patched_preprocessing
from fixkit_ludwig.trainer_hooks import StepCallback, hooked

if TYPE_CHECKING:
    from ludwig.api import LudwigModel
else:
    LudwigModel = object


@dataclass
class _State:
    """``calls`` counts the calls that are under way, since ``train`` calls other methods.

    ``record`` is what the model's folder keeps beside Ludwig's files. The ``LLM`` shares it.
    """

    session: Session
    base_model: BaseModelInfo | None = None
    record: dict[str, Any] = field(default_factory=dict)
    calls: int = 0
    training: bool = False
    keep_in_pickle = False


class LudwigModelHooks(Overrides, LudwigModel):  # type: ignore[misc]
    """A mixin for one ``LudwigModel`` of type ``llm``. Each method overrides Ludwig's."""

    _fixkit: _State

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "model":  # Ludwig builds it in the middle of train, and of load.
            _hook_llm(self)

    def load_weights(self, model_dir: str, *args: Any, **kwargs: Any) -> None:
        super().load_weights(model_dir, *args, **kwargs)
        saved, record = modes.read_record(model_dir), self._fixkit.record
        self.model._fixkit.own_prompts = bool(saved.get(modes.OWN_PROMPTS))
        record.pop(modes.OWN_PROMPTS, None)
        record.update({**saved, **record})

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        self._fixkit.base_model = None  # The files may have changed since the last call.
        with _preprocessing(self):
            return super().preprocess(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        callback = StepCallback()
        self.callbacks: list[Any] = [*self.callbacks, callback]
        try:
            with _api_call(self, training=True), contextlib.closing(callback):
                return super().train(*args, **kwargs)
        except UnboundLocalError as error:  # Ludwig's clean-up can fail, and hide the cause.
            if isinstance(error.__context__, FixkitError):
                raise error.__context__ from None
            raise
        finally:
            self.callbacks = [other for other in self.callbacks if other is not callback]

    def train_online(self, *args: Any, **kwargs: Any) -> Any:
        with _api_call(self, training=True), _preprocessing(self), contextlib.ExitStack() as stack:

            def hook(trainer: Any) -> Any:
                def train(run: Callable[..., Any], dataset: Any) -> Any:
                    with hooked(trainer):
                        return run(dataset)

                stack.enter_context(Wrapped(trainer, "train_online", train))
                return trainer

            if (known := getattr(self, private_api.ONLINE_TRAINER)) is not None:
                hook(known)
            else:
                create = Wrapped(self.backend, "create_trainer", lambda new, **k: hook(new(**k)))
                stack.enter_context(create)
            return super().train_online(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with _api_call(self), _preprocessing(self):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with _api_call(self), _preprocessing(self):
            return super().predict(*args, **kwargs)

    def collect_activations(self, *args: Any, **kwargs: Any) -> Any:
        with _api_call(self), _preprocessing(self):
            return super().collect_activations(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with _api_call(self):
            if self.model is not None:  # This method bypasses the LLM's own generate.
                self.model._fixkit.fix_model(self.model)
            self._fixkit.session.report.add(findings.GENERATE_UNCHECKED)
            return super().generate(*args, **kwargs)


def install(model: Any, session: Session, saved_keys: dict[str, Any], *, fix_now: bool) -> None:
    """Put ``LudwigModelHooks`` on ``model``, unless it has them. It saves ``saved_keys``."""
    if not isinstance(model, LudwigModelHooks):
        LudwigModelHooks.put_with_state(model, _State(session, record=saved_keys))
    model._fixkit.session = session
    if model.model is not None:
        settings = model.config_obj
        is_trained = settings.trainer.type != "none" and not peft_adapters.are_configured(settings)
        state = llm_hooks.install(model.model, session, is_trained=is_trained)
        state.record = model._fixkit.record
        if fix_now:
            state.reset()
            state.fix_model(model.model)


def _preprocessing(model: Any) -> contextlib.AbstractContextManager[None]:
    return patched_preprocessing(
        model, model._fixkit.session, functools.partial(_base_model_info, model)
    )


def _base_model_info(model: Any) -> BaseModelInfo:
    state: _State = model._fixkit
    state.base_model = state.base_model or BaseModelInfo(model.config_obj, state.session.report.add)
    return state.base_model


def _hook_llm(model: Any) -> None:
    """Hook the ``LLM``. During a call, fix its base model now, before Ray sends copies away."""
    state: _State = model._fixkit
    if model.model is not None:
        llm_state = llm_hooks.install(model.model, state.session)
        llm_state.record = state.record
        if state.calls:
            llm_state.keep_in_pickle = model.backend.BACKEND_TYPE == "ray"
            llm_state.fix_base_model(model.model, training=state.training)


@contextlib.contextmanager
def _api_call(model: Any, *, training: bool = False) -> Iterator[None]:
    state: _State = model._fixkit
    report, was_training = state.session.report, state.training
    state.calls, state.training = state.calls + 1, training
    try:
        if model.backend.BACKEND_TYPE == "ray":
            report.add(findings.ON_RAY)
        _hook_llm(model)
        yield
    except Exception as error:
        if isinstance(llm := model.model, llm_hooks.LLMHooks):
            state.session.explain(error, lambda: llm._fixkit.describe(llm, training=training))
        raise
    finally:
        state.calls, state.training = state.calls - 1, was_training
        if not state.calls:
            if isinstance(model.model, llm_hooks.LLMHooks):
                llm_state = model.model._fixkit
                llm_state.keep_in_pickle = llm_state.tuning_batch_size = False
                if not training or model.config_obj.trainer.type == "none":
                    _report_idle_fixes(state.session)
            report.publish()


def _report_idle_fixes(session: Session) -> None:
    """Give a line in the report to each fix that had nothing to do outside training."""
    seen = {finding.fix for finding in session.report.findings}
    for fix, text in (
        ("precision", "Nothing is trained."),
        ("collate", "The prompts reached the model as Ludwig would have given them."),
        ("health", "Nothing is trained."),
    ):
        if fix not in seen:
            session.report.add(Finding(fix, "not_needed", text))
