"""Label repairs on batches in host memory, in a script that has set a default device."""

import torch

import fixkit
from tests.device.simulator import DEVICE
from tests.hf import tiny


def masking_by_pad_id(samples):
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], True, 1)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 1, -100)}


def test_a_masked_eos_is_restored():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    samples = [{"input_ids": torch.tensor(ids)} for ids in ([5, 6, 7, 1], [8, 1])]
    loader = torch.utils.data.DataLoader(samples, 2, collate_fn=masking_by_pad_id)
    session = fixkit.Session({"collate": {"restore_eos": True}, "report": False})
    run = session.describe(tiny.llama(pad_token_id=1), tokenizer=tokenizer, training=True)
    session.wrap_loader(run, loader)
    with torch.device(DEVICE):
        batch = loader.collate_fn(samples)
    assert batch["labels"].tolist() == [[5, 6, 7, 1], [8, 1, -100, -100]]
