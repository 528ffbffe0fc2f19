"""Ragged samples are padded only for ``HuggingFaceModel``'s own loss."""

import pytest
from composer import Trainer
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader

from fixkit.testing import samples
from fixkit_composer import FixKit


class OwnLoss(HuggingFaceModel):
    def loss(self, outputs, batch):
        return outputs.logits.square().mean()


@pytest.mark.parametrize("kind", [HuggingFaceModel, OwnLoss])
def test_only_the_models_own_loss_gets_padding(kind):
    model, masks = kind(samples.llama(), samples.tokenizer()), []
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    loader = DataLoader(samples.rows(4, ragged=True), 4, collate_fn=samples.stack)
    algorithms = [FixKit(report=False)]
    trainer = Trainer(
        model=model, train_dataloader=loader, algorithms=algorithms, progress_bar=False
    )
    trainer.fit(duration="1ba")
    assert any(not mask.all() for mask in masks) == (kind is HuggingFaceModel)
