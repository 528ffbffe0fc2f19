"""An evaluation that will fail, or give nothing, is announced at the first training step."""

import contextlib
import resource

import datasets
import psutil
import pytest
import transformers

import fixkit
from tests.hf import tiny
from tests.hf.test_causes import EVALUATES, Wrapper, samples


def warnings_after_one_step(trainer):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop, control.should_evaluate = True, False

        def on_epoch_end(self, args, state, control, **_):
            control.should_evaluate = False

    report = fixkit.apply(trainer, {"report": False})
    trainer.add_callback(Stop)
    trainer.train()
    return {
        f.topic: f.message for f in report.findings if (f.fix, f.status) == ("health", "warning")
    }


@contextlib.contextmanager
def memory_left(mib):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + mib * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def wide(kind=list, args=None, **more):
    """Its evaluation has 512 x 12 x 16,384 logits: 384 MiB."""
    args = {**EVALUATES, "per_device_eval_batch_size": 64, **(args or {})}
    more = {"eval_dataset": kind(tiny.rows(512)), "compute_metrics": lambda *_, **__: {}, **more}
    return tiny.trainer(tiny.llama(vocab_size=2**14), args=args, **more)


class Opaque:
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return self.rows[index]


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, Opaque])
def test_logits_that_will_not_fit(kind):
    trainer = wide(kind)
    with memory_left(300):
        message = warnings_after_one_step(trainer)["evaluation memory"]
    assert "384 MiB of logits for compute_metrics" in message
    assert not getattr(trainer.eval_dataset, "reads", 0)


def test_they_do_not_fit_and_the_error_says_so():
    alone, trainer = (wide(eval_dataset=tiny.rows(4096)) for _ in range(2))
    fixkit.apply(trainer, {"report": False})
    with memory_left(300), pytest.raises(RuntimeError, match="allocate memory"):
        alone.evaluate()
    with memory_left(300), pytest.raises(RuntimeError, match="allocate memory") as caught:
        trainer.predict(trainer.eval_dataset)
    assert "preprocess_logits_for_metrics" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "remedy",
    [
        {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)},
        {"args": {"batch_eval_metrics": True}, "compute_metrics": lambda p, compute_result: {}},
        {"compute_metrics": None},
        {"eval_dataset": tiny.rows(16)},
    ],
)
def test_an_evaluation_that_fits_gets_no_warning(remedy):
    trainer = wide(**remedy)
    with memory_left(300):
        assert warnings_after_one_step(trainer) == {}
        assert "eval_loss" in trainer.evaluate()


def test_a_model_that_returns_less_than_its_lm_heads_logits_gets_no_warning():
    class Verbalizer(Wrapper):
        def forward(self, input_ids, labels):
            output = self.lm(input_ids=input_ids, labels=labels)
            return {"loss": output.loss, "logits": output.logits[:, -1, :2].clone()}

    model = Verbalizer()
    model.lm = tiny.llama(vocab_size=2**14)
    data = {"eval_dataset": tiny.rows(512), "compute_metrics": lambda _: {}}
    trainer = tiny.trainer(model, args={**EVALUATES, "per_device_eval_batch_size": 64}, **data)
    with memory_left(300):
        assert warnings_after_one_step(trainer) == {}
        assert "eval_loss" in trainer.evaluate()


class TwoLabels(Wrapper):
    def forward(self, input_ids, attention_mask, labels, class_label=None):
        return self.lm(input_ids=input_ids, labels=labels)


@pytest.mark.parametrize(
    ("model", "data", "args", "cause"),
    [
        (Wrapper, tiny.rows(4), {}, "no labels in Wrapper.forward. Set label_names=['labels']"),
        (TwoLabels, tiny.rows(4), {}, "the batches lack ['class_label']"),
        (tiny.llama, samples(), {}, "its data set lacks ['labels']"),
        (Wrapper, tiny.rows(4), {"label_names": ["labels"]}, ""),
        (tiny.llama, tiny.rows(4), {}, ""),
    ],
)
def test_an_evaluation_that_will_give_no_loss(model, data, args, cause):
    def make():
        settings = {**EVALUATES, "remove_unused_columns": False, **args}
        return tiny.trainer(model(), args=settings, eval_dataset=data)

    assert ("eval_loss" not in make().evaluate()) == bool(cause)
    found = warnings_after_one_step(make())
    assert cause in found["evaluation loss"] if cause else not found


def test_a_best_metric_that_nothing_computes():
    class Adds(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_f1"] = 1.0

    def make(metric, **more):
        args = {**EVALUATES, "metric_for_best_model": metric}
        return tiny.trainer(tiny.llama(), args=args, **{"eval_dataset": tiny.rows(4), **more})

    assert "'eval_loss'" in warnings_after_one_step(make("f1"))["best metric"]
    two = {"news": tiny.rows(4), "chat": tiny.rows(4)}
    assert (
        "eval_news_loss" in warnings_after_one_step(make("loss", eval_dataset=two))["best metric"]
    )
    assert not warnings_after_one_step(make("loss"))
    assert not warnings_after_one_step(make("f1", callbacks=[Adds]))
