"""The checkpoint fix in Composer, whose ``should_save_peft_only`` drops ``modules_to_save``."""

import peft
import pytest
import torch

from fixkit.testing import samples
from tests.composer_plugin import driver


def fit(copies, config, **arguments):
    adapter = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=copies)
    model = driver.wrap(samples.llama(), samples.tokenizer(), peft_config=adapter)
    settings = {"train_dataloader": driver.loader(), "max_duration": "2ba", **arguments}
    trainer = driver.trainer_for(model, config, **settings)
    if "load_path" in arguments:
        trainer.fit(duration="1ba")
    else:
        trainer.fit()
    report = driver.outcome_of(trainer)
    trainer.close()
    return trainer, report


@pytest.mark.parametrize("copies", [None, ["lm_head"]])
def test_a_trained_copy_that_composer_does_not_save(copies):
    trainer, first = fit(copies, {"report": False}, save_folder="saved")
    path = trainer.saved_checkpoints[-1]
    assert not any(
        "lm_head" in key for key in torch.load(path, weights_only=False)["state"]["model"]
    )
    assert first.topics("checkpoint", "warning") == ({"contents"} if copies else set())
    _, resumed = fit(copies, {"report": False}, load_path=path, load_strict_model_weights=False)
    lost = {"not in the checkpoint"} if copies else set()
    assert resumed.topics("checkpoint", "warning") == lost
    assert copies or resumed.topics("checkpoint", "not_needed") == {"restored"}
