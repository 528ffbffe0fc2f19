"""What a worker sends to its parent. The pipe is stood in for by ``pickle``."""

import copy
import pickle

import pytest
from torch import nn
from torch.testing import assert_close

import fixkit
from fixkit.testing import CHUNKED, Job, samples
from fixkit_lightning import FixKit, private_api
from fixkit_lightning.spawn import SyncParentModel
from tests.lightning_plugin import driver


@pytest.mark.parametrize("parent_has_tokenizer", [True, False])
def test_grown_embeddings_fit_into_the_parent(parent_has_tokenizer, monkeypatch):
    tokenizer = samples.tokenizer()
    tokenizer.add_tokens(["<turn>"])
    parent = driver.Module(Job(tokenizer=tokenizer if parent_has_tokenizer else None))
    trainer = driver.trainer(parent.job, callbacks=[callback := FixKit(**CHUNKED)])
    trainer.strategy.connect(parent)
    monkeypatch.setattr(private_api, "launching_trainer", lambda: trainer)

    message = SyncParentModel(worker := copy.deepcopy(parent))
    fixkit.normalize_tokenizer(copy.deepcopy(tokenizer), worker)
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.deepcopy(parent).load_state_dict(worker.state_dict())
    pickle.loads(pickle.dumps(message))
    parent.load_state_dict(worker.state_dict())
    assert_close(parent.state_dict(), worker.state_dict())
    expected = {"fixed" if parent_has_tokenizer else "warning"}
    assert driver.statuses(callback.report, "tokenizer") == expected


def test_the_message_of_a_large_model_does_not_fill_the_pipe():
    message = SyncParentModel(model := nn.ModuleList(nn.Linear(1, 1) for _ in range(2000)).half())
    model.float()
    assert len(pickle.dumps(message)) < 1000
