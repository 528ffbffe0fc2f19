import pytest
import torch

import fixkit
from fixkit.commands.plan import oom
from tests.core.plan.support import Model


def exhaust_the_cpu(*_):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_cuda(*_):
    """A shim: with no GPU, this is the error that its allocator raises."""
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.95 GiB.")


def failed_step(fail, model=None, config=None, calls=1):
    """Return the error of a step that fails in the optimizer, and its text before fixkit saw it."""
    model = model or Model()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_pre_hook(fail)
    session = fixkit.Session({"report": False, "health": False, **(config or {})})
    run = session.describe(model, training=True, optimizers=[optimizer])
    session.fix(run)
    steps = session.watch_steps(run)
    batch = {"input_ids": torch.zeros(4, 256, dtype=torch.long)}
    try:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    except Exception as error:
        before = str(error)
        for _ in range(calls):
            steps.on_error(error)
        return error, before
    finally:
        steps.close()


def rows_of(error):
    lines = (line for line in str(error).splitlines() if line.startswith("  "))
    return {line[2:18].strip(): " ".join(line[18:].split()) for line in lines}


@pytest.mark.parametrize(
    ("fail", "kind"), [(exhaust_the_cpu, RuntimeError), (exhaust_cuda, torch.cuda.OutOfMemoryError)]
)
def test_the_error_keeps_its_type_and_text_and_gains_the_breakdown_once(fail, kind):
    error, before = failed_step(fail, config={"loss": False}, calls=2)
    assert (type(error), len(error.args)) == (kind, 1)
    assert str(error).startswith(before)
    assert str(error).count("fixkit plan MODEL --batch 4 --length 256") == 1
    rows = rows_of(error)
    assert (rows["weights"], rows["gradients"]) == ("3 MiB", "3 MiB 3 MiB made so far")
    assert rows["optimizer state"] == "5 MiB 0 MiB made so far"
    assert rows["activations"].endswith("estimated for 4 x 256 tokens")
    assert rows["logits"] == "47 MiB estimated, in full"  # Three of 1,024 x 4,000, in fp32.


def test_chunked_logits_count_as_such():
    error, _ = failed_step(exhaust_cuda, config={"loss": {"chunk_tokens": 64}})
    assert rows_of(error)["logits"] == "3 MiB in chunks; 47 MiB without fixkit"


def test_a_model_that_cannot_be_traced_still_gets_what_can_be_counted():
    class Fussy(Model):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels)

    error, _ = failed_step(exhaust_cuda, Fussy())
    assert rows_of(error)["weights"] == "3 MiB"
    assert "activations and logits are not known: this model cannot be traced" in str(error)


def test_under_observe_the_error_is_unchanged_and_the_breakdown_is_printed(capsys):
    error, before = failed_step(exhaust_cuda, config={"mode": "observe"})
    assert str(error) == before
    assert "fixkit plan MODEL" in capsys.readouterr().err


def test_another_error_is_left_alone():
    error, before = failed_step(lambda *_: torch.ones(2) @ torch.ones(3))
    assert str(error) == before


def test_a_breakdown_that_itself_runs_out_of_memory_hides_nothing(monkeypatch):
    monkeypatch.setattr(oom, "memory_breakdown", exhaust_the_cpu)
    error, before = failed_step(exhaust_cuda)
    assert str(error) == before
