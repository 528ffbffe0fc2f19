"""What the scripts for two ranks share. A launch is slow, so it runs many scenarios."""

import json
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from fixkit.testing import samples
from tests.composer_plugin import shims
from tests.composer_plugin.driver import fsdp, loader, trainer_for, wrap


def run_all(scenarios):
    """Write each one's traceback, or None, to this rank's file. After a failure, ranks may be out
    of step, so the rest is not run.
    """
    shims.make_gloo_average()
    results = {}
    try:
        for name, scenario in scenarios.items():
            scenario()
            results[name] = None
    except BaseException:
        results[name] = traceback.format_exc()
        raise
    finally:
        Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def outcome(folder, name):
    """Fail unless the scenario passed on both ranks."""
    files = [Path(folder, f"rank{rank}.json") for rank in (0, 1)]
    results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    errors = [result.get(name, "It was not reached.") for result in results]
    assert not any(errors), "\n".join(filter(None, errors))


def on_meta(tied=False, initialiser=lambda module: None):
    """A meta model, with an FSDP unit for each layer. By default its initialiser does nothing."""
    with torch.device("meta"):
        model = samples.llama(seed=1, tie_word_embeddings=tied)
    model.param_init_fn = initialiser
    return in_units(model)


def in_units(model):
    model.fsdp_wrap_fn = lambda module: type(module).__name__.endswith("DecoderLayer")
    return model


def sharded(model, version, config=None, options=None, **arguments):
    """Return a trainer that has sharded the model, through the shim ``cuda_is_the_cpu``."""
    with shims.cuda_is_the_cpu():
        parallelism = fsdp(version, **options or {})
        return trainer_for(wrap(model), config, parallelism_config=parallelism, **arguments)


def logits_of(trainer):
    """Return the logits for this rank's first batch."""
    return trainer.predict(loader(), subset_num_batches=1)[0]["logits"].clone()


def right_logits(model):
    with torch.no_grad():
        return model(**next(iter(loader()))).logits
