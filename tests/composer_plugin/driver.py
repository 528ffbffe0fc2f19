"""Builds Composer trainers, and runs a job of the conformance suite in one."""

import re

import torch
from composer import Callback, ComposerModel, Trainer
from composer.algorithms import GradientClipping
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from composer.utils import dist
from composer.utils.parallelism import FSDP2Config, FSDPConfig, ParallelismConfig
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader

import fixkit_composer
from fixkit.testing import Outcome, samples
from tests.composer_plugin import shims


class OwnStep(ComposerModel):
    """A hand-written model, whose loss is ``step(model, batch)``."""

    def __init__(self, model, step, tokenizer=None):
        super().__init__()
        self.model, self.step, self.tokenizer = model, step, tokenizer

    def forward(self, batch):
        return self.step(self.model, batch)

    def loss(self, outputs, batch):
        return outputs


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def batch_end(self, state, logger):
        self.seen.append(state.total_loss_dict["loss/train/total"])


def wrap(model, tokenizer=None, **options):
    metrics = [LanguageCrossEntropy(), LanguagePerplexity()]
    return HuggingFaceModel(model, tokenizer, **{"use_logits": True, "metrics": metrics, **options})


def loader(rows=None, collate_fn=samples.stack, batch_size=4, **options):
    rows = samples.rows() if rows is None else rows
    sampler = dist.get_sampler(rows, shuffle=False)
    return DataLoader(rows, batch_size, sampler=sampler, collate_fn=collate_fn, **options)


def fsdp(version, **options):
    if version == 1:
        return ParallelismConfig(fsdp=FSDPConfig(**{"mixed_precision": "FULL", **options}))
    return ParallelismConfig(fsdp2=FSDP2Config(**{"mixed_precision": "FULL", **options}))


def trainer_for(model, config=None, **arguments):
    """Return a quiet trainer on the CPU. With a config, ``FixKit`` is its first algorithm."""
    ours = [] if config is None else [fixkit_composer.FixKit(**config)]
    defaults = {"device": "cpu", "progress_bar": False, "run_name": "run", "seed": 0}
    if "optimizers" not in arguments:
        defaults["optimizers"] = torch.optim.SGD(model.parameters(), 0.5)
    arguments["algorithms"] = [*ours, *arguments.get("algorithms", ())]
    return Trainer(model=model, **{**defaults, "dist_timeout": 60, **arguments})


def weights_of(trainer, prefix="model."):
    options = StateDictOptions(full_state_dict=True)
    weights = get_model_state_dict(trainer.state.model, options=options)
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in weights.items()}


def outcome_of(trainer):
    state = trainer.state
    losses = next((each.seen for each in state.callbacks if isinstance(each, Losses)), [])
    report = next((each.report for each in state.algorithms if hasattr(each, "report")), None)
    return Outcome(losses, weights_of(trainer), report)


def reported(report, status):
    """Return the settings and the topics of the findings that have this status."""
    return {key for f in report.findings if f.status == status for key in (f.setting, f.topic)}


def numbers_fixed(report, setting):
    """Return the numbers that a setting's ``fixed`` findings name."""
    findings = (f for f in report.findings if (f.status, f.setting) == ("fixed", setting))
    numbers = re.findall(r"\d+(?:[.,]\d+)*", " ".join(finding.message for finding in findings))
    return {float(number.replace(",", "")) for number in numbers}


def train(job, fsdp_version=2, **arguments):
    if job.loss:
        model = OwnStep(job.model, job.loss, job.tokenizer)
    else:
        model = wrap(job.model, job.tokenizer)
    times = 0 if job.config is None else job.applications
    algorithms = [fixkit_composer.FixKit(**job.config) for _ in range(times)]
    if job.clip:
        algorithms.insert(0, GradientClipping("norm", job.clip))
    settings = {
        "train_dataloader": loader(job.rows, job.collate_fn, job.batch_size * job.accumulate),
        "device_train_microbatch_size": job.batch_size,
        "max_duration": f"{job.steps}ba",
        "optimizers": job.make_optimizer(job.model.parameters()),
        "algorithms": algorithms,
        "callbacks": [Losses()],
        "save_folder": job.save_to,
        "save_interval": f"{job.steps}ba",
        "load_path": job.resume_from,
    }
    if job.scaler:
        settings.update(device=shims.AnyPrecision(), precision="amp_fp16")
        settings["callbacks"].append(shims.CPUScaler())
    if job.sharding == "fsdp":
        settings["parallelism_config"] = fsdp(fsdp_version, state_dict_type="sharded")
    with shims.cuda_is_the_cpu():
        trainer = trainer_for(model, **{**settings, **arguments})
    trainer.fit()
    outcome = outcome_of(trainer)
    if job.save_to:
        saved = dist.all_gather_object(trainer.saved_checkpoints)[0][-1]
        outcome.checkpoint = saved.rpartition("/")[0] if job.sharding == "fsdp" else saved
    trainer.close()
    return outcome
