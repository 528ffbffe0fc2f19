"""The tokenizer fix with torch alone: a hand-written tokenizer and model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fixkit
from fixkit.fixes.tokenizer.plugin import fixkit_normalize_tokenizer, fixkit_validate


class Words:
    eos_token, pad_token = "</s>", "<pad>"

    def __init__(self, *added):
        self.words = ["a", "b", "c", "</s>", "<pad>", *added]

    def get_vocab(self):
        return {word: number for number, word in enumerate(self.words)}

    def get_added_vocab(self):
        return {word: number for word, number in self.get_vocab().items() if number >= 3}

    def encode(self, text, add_special_tokens=True):
        return [self.words.index(word) for word in text.split()]

    def add_special_tokens(self, roles):
        raise NotImplementedError

    def apply_chat_template(self, conversation, **options):
        raise NotImplementedError


class Bigram(nn.Module):
    def __init__(self, tied=False, sparse=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4, sparse=sparse), nn.Linear(4, 5)
        if tied:
            self.head.weight = self.embed.weight

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        return self.head(self.embed(torch.tensor(ids)))


def run_of(model, tokenizer, config=None, **facts):
    config = fixkit.load_config(config or {})
    return fixkit.Run(
        model=model, tokenizer=tokenizer, config=config, report=fixkit.Report(), **facts
    )


ASKED = {"tokenizer": {"grow_embeddings": True}}


def statuses(run):
    fixkit_normalize_tokenizer(run)
    return [finding.status for finding in run.report.findings]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_growing_keeps_old_embeddings_ties_identity_and_the_rng(tied, dtype):
    model = Bigram(tied).to(dtype)
    with pytest.raises(IndexError):
        model([6])
    parameters, before = list(model.parameters()), copy.deepcopy(model.state_dict())
    rng = torch.get_rng_state()

    fixkit.normalize_tokenizer(Words("<x>", "<y>"), model)
    assert model([6]).shape == (1, 7)
    assert (model.embed.num_embeddings, model.head.out_features) == (7, 7)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(torch.get_rng_state(), rng)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor[:5], before[name])
        assert torch.equal(tensor[6], before[name].double().mean(0).to(dtype))


def test_an_optimizer_that_has_stepped_goes_on_while_an_old_graph_is_alive():
    model = Bigram(tied=True)
    optimizer = torch.optim.Adam(model.parameters())
    loss = model([0]).sum()
    loss.backward()
    optimizer.step()
    momentum = optimizer.state[model.embed.weight]["exp_avg"].clone()

    fixkit.normalize_tokenizer(Words("<x>"), model, optimizers=[optimizer])
    assert torch.equal(optimizer.state[model.embed.weight]["exp_avg"][:5], momentum)
    before = model.embed.weight[5].detach().clone()
    model([5]).sum().backward()
    optimizer.step()
    assert not torch.equal(model.embed.weight[5], before)


def test_a_sparse_gradient_grows():
    model = Bigram(sparse=True)
    model([0]).sum().backward()
    fixkit.normalize_tokenizer(Words("<x>"), model)
    model([5]).sum().backward()
    assert model.embed.weight.grad.to_dense().any(1).tolist() == [True] + [False] * 4 + [True]


def test_frozen_new_embeddings_are_reported_until_they_are_unfrozen():
    model = Bigram()
    model.embed.requires_grad_(False)
    run = run_of(model, Words("<x>"), ASKED)
    assert statuses(run) == ["fixed", "warning"]
    assert run.report.findings[-1].topic == "untrained rows"
    model.embed.requires_grad_()
    assert statuses(run) == ["fixed"]


def test_a_meta_model_waits_for_its_weights():
    model = Bigram().to("meta")
    run = run_of(model, Words("<x>"), ASKED)
    assert statuses(run) == ["warning"]
    model.load_state_dict(Bigram().state_dict(), assign=True)
    assert statuses(run) == ["fixed"]


def test_a_meta_model_that_will_be_sharded_grows_at_once():
    model = Bigram().to("meta")
    size = model.get_input_embeddings().num_embeddings
    assert statuses(run_of(model, Words("<x>"), ASKED, materializes=True)) == ["fixed"]
    assert all(len(p) == size + 1 and p.is_meta for p in model.parameters())


def test_under_ddp_a_token_that_may_be_used_warns_and_one_that_will_be_stops():
    model, tokenizer = Bigram(), Words("<x>")
    run = run_of(model, tokenizer, ASKED, sharding="ddp", wrapped=True)
    assert statuses(run) == ["warning"]
    tokenizer.pad_token = "<x>"
    with pytest.raises(fixkit.FixkitError, match=r"'<x>'.*DDP"):
        fixkit_validate(run)
    fixkit_validate(run_of(model, tokenizer, {"tokenizer": False}, sharding="ddp", wrapped=True))
    assert len(model.embed.weight) == 5
    assert statuses(run_of(model, tokenizer, ASKED, sharding="ddp", training=True)) == ["fixed"]


def test_turned_off_the_embeddings_keep_their_size():
    model = Bigram()
    run = run_of(model, Words("<x>"), {"tokenizer": {"grow_embeddings": False}})
    assert statuses(run) == ["not_needed"]
    with pytest.raises(IndexError):
        model([5])
    assert len(model.embed.weight) == 5


def test_only_the_student_of_a_pair_grows():
    pair = nn.ModuleList([Bigram(), Bigram()])
    assert statuses(run_of(pair, Words("<x>"), ASKED)) == ["not_needed"]
    pair[0].requires_grad_(False)
    assert statuses(run_of(pair, Words("<x>"), ASKED)) == ["fixed"]
    assert [len(model.embed.weight) for model in pair] == [5, 6]


def test_what_cannot_be_checked_is_no_warning():
    assert statuses(run_of(Bigram(), None)) == ["not_needed"]
    assert statuses(run_of(Bigram(), object())) == ["not_needed"]
    assert statuses(run_of(nn.Embedding(5, 2), Words())) == ["not_needed"]
    with pytest.raises(fixkit.FixkitError, match="str is not a tokenizer"):
        fixkit.normalize_tokenizer("gpt2")


def effects(run):
    return [(f.status, f.effect) for f in run.report.findings if f.status != "not_needed"]


@pytest.mark.parametrize("mode", ["fix", "exact"])
def test_the_embeddings_grow_when_a_token_is_first_used_with_an_optimizer_that_nobody_named(mode):
    def train(model, grow):
        optimizer = torch.optim.Adam(model.parameters())
        for ids in ([0, 1], [5, 2], [6]):
            if grow and 5 in ids:
                fixkit.normalize_tokenizer(Words("<x>", "<y>"), model, optimizers=optimizer)
            model(ids).logsumexp(1).sum().backward()
            optimizer.step()
        return model.state_dict()

    right = copy.deepcopy(model := Bigram())
    run = run_of(model, Words("<x>", "<y>"), {"mode": mode})
    assert statuses(run) == ["not_needed"]
    assert len(model.embed.weight) == 5
    assert b"fixkit" not in pickle.dumps(model)
    torch.testing.assert_close(train(model, False), train(right, True), rtol=0, atol=0)
    assert effects(run) == [("fixed", "rescued")]
    assert not model.embed._forward_pre_hooks


@pytest.mark.parametrize("config", [{"mode": "observe"}, {"mode": "observe", **ASKED}])
def test_under_observe_the_error_stays(config):
    run = run_of(model := Bigram(), Words("<x>"), config, datasets=[[{"labels": [5]}]])
    statuses(run)
    with pytest.raises(IndexError):
        model([5])
    assert set(effects(run)) == {("warning", "none")}


@pytest.mark.parametrize(
    ("datasets", "sharding", "size", "expected"),
    [
        ([[{"input_ids": [0], "labels": [5]}]], "none", 6, [("fixed", "rescued")]),
        ([[{"input_ids": [5]}]], "none", 5, []),
        ([[{"input_ids": [0]}] * 1500 + [{"input_ids": [5]}]], "ddp", 6, [("fixed", "rescued")]),
        ([[{"input_ids": [0], "labels": 5}]], "ddp", 5, []),
        ([iter([{"input_ids": [5]}])], "ddp", 5, [("warning", "none")]),
    ],
)
def test_they_grow_beforehand_only_for_a_token_in_the_data(datasets, sharding, size, expected):
    run = run_of(model := Bigram(), Words("<x>"), datasets=datasets, sharding=sharding)
    statuses(run)
    assert (len(model.embed.weight), effects(run)) == (size, expected)


@pytest.mark.parametrize("grown_first", [False, True])
def test_the_model_takes_the_size_of_a_checkpoint(grown_first):
    saved, model, config = Bigram(), Bigram(), ASKED if grown_first else {}
    if not grown_first:
        fixkit.normalize_tokenizer(Words("<x>"), saved)
    statuses(run_of(model, Words("<x>"), config))
    model.load_state_dict(saved.state_dict())
    statuses(run_of(model, Words("<x>"), config, resuming=True))
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    assert model([5]).shape == (1, 6)
