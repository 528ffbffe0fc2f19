import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from fixkit import FixkitError, load_weights
from fixkit.common import checkpoint, lazy_tensor
from tests.core.init.models import (
    Tiny,
    emptied,
    on_meta,
    rows,
    same,
    without,
)


def write_shards(model, folder, save=save_file, stem="model", suffix="safetensors"):
    folder.mkdir(parents=True)
    state = without(model.state_dict(), "head.weight")
    table = {key: f"{stem}-{number % 2}.{suffix}" for number, key in enumerate(state)}
    for shard in set(table.values()):
        save({key: state[key] for key in state if table[key] == shard}, folder / shard)
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": table}))
    return index


@pytest.mark.parametrize("build", [on_meta, emptied])
def test_every_kind_of_file(reference, tmp_path, build):
    save_model(reference, "one.safetensors")
    torch.save(reference.state_dict(), "one.pt")
    torch.save(reference.state_dict(), "old.bin", _use_new_zipfile_serialization=False)
    index = write_shards(reference, tmp_path / "safe")
    write_shards(reference, tmp_path / "bin", torch.save, "pytorch_model", "bin")
    Path("only é").mkdir()
    torch.save(reference.state_dict(), "only é/last.ckpt")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    models = []
    for source in ("one.safetensors", "one.pt", "old.bin", index, "safe", "bin", "only é"):
        models.append(build())
        load_weights(models[-1], source, device="cpu")
    for path, content in files.items():
        assert path.read_bytes() == content
        with path.open("r+b") as file:
            file.write(bytes(len(content)))
    for model in models:
        assert same(model, reference)
        assert all(p.untyped_storage().resizable() for p in model.parameters())


def test_a_file_of_another_dtype(reference):
    save_model(reference.bfloat16(), "half.safetensors")
    model = on_meta()
    load_weights(model, "half.safetensors")
    assert torch.equal(model.embed.weight, reference.embed.weight.float())


@pytest.mark.parametrize("shape", [(), (0, 3), (23,), (5, 3), (2, 13), (3, 2, 4)])
def test_any_slice_of_a_safetensors_file_is_read_in_blocks(shape, monkeypatch):
    monkeypatch.setattr(checkpoint, "BLOCK", 7)
    monkeypatch.setattr(lazy_tensor, "BLOCK", 7)
    values = torch.randn(shape)
    save_file({"weight": values}, "one.safetensors")
    stored = checkpoint.open_source("one.safetensors")["weight"]
    for start in range(values.numel() + 1):
        with torch.device("meta"):
            stored.copy_into(out := torch.empty(values.numel() - start, device="cpu"), start)
        assert torch.equal(out, values.flatten()[start:])
    strided = torch.empty(*shape, 2, dtype=torch.float64)[..., 0]
    stored.copy_into(strided, 0)
    assert torch.equal(strided, values.double())


def test_a_file_that_is_replaced_during_the_load_is_named():
    save_file({"weight": torch.ones(4, 2)}, "one.safetensors")
    stored = checkpoint.open_source("one.safetensors")["weight"]
    for other in ({"weight": torch.ones(2, 4)}, {"bias": torch.ones(4, 2)}):
        save_file(other, "one.safetensors")
        with pytest.raises(FixkitError, match=r"one\.safetensors .*damaged"):
            stored.copy_into(torch.empty(4, 2), 0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model.", "module._orig_mod.net."])
@pytest.mark.parametrize(
    "nest",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3, "loss": torch.ones(())},
        lambda state: {"model": state, "ema": {key: value * 0 for key, value in state.items()}},
        lambda state: {"state": {"model": state, "optimizers": {"step": torch.ones(())}}},
        lambda state: {"generator": state},
    ],
)
def test_prefixes_and_nesting(reference, prefix, nest):
    torch.save(nest({prefix + key: v for key, v in reference.state_dict().items()}), "saved.pt")
    model = on_meta()
    assert not rows(load_weights(model, "saved.pt"), "warning")
    assert same(model, reference)


def test_the_model_may_have_the_prefix(reference):
    model = nn.ModuleDict({"base": on_meta(), "score": nn.Linear(8, 2, False, device="meta")})
    load_weights(model, reference.state_dict() | {"score.weight": torch.ones(2, 8)})
    assert same(model.base, reference)
    assert model.score.weight.sum() == 16


def test_two_candidates_are_not_guessed_between():
    both = nn.ModuleDict({"teacher": Tiny(), "student": Tiny()})
    with pytest.raises(FixkitError, match=r"'teacher\.', 'student\.'"):
        load_weights(on_meta(), both.state_dict())


def test_old_spellings_obsolete_and_unexpected_keys(reference):
    state = reference.state_dict()
    state["body.1.gamma"] = state.pop("body.1.weight")
    state["body.1.beta"] = state.pop("body.1.bias")
    state |= dict.fromkeys(["body.attn.bias", "rotary.inv_freq", "body.2.weight"], torch.ones(8))
    model = on_meta()
    findings = load_weights(model, state)
    assert rows(findings, "warning") == [("init.weights", "unexpected keys: body.2.weight")]
    assert same(model, reference)


@pytest.mark.parametrize("kept", [0, 0.1, 0.99])
@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_truncated_file(reference, name, kept):
    save_model(reference, "model.safetensors")
    torch.save(reference.state_dict(), "model.pt")
    os.truncate(name, int(os.path.getsize(name) * kept))
    with pytest.raises(FixkitError, match=f"{name} .*truncated"):
        load_weights(on_meta(), name)


def test_a_bad_last_shard_changes_nothing(reference, tmp_path):
    folder = write_shards(reference, tmp_path / "saved").parent
    (folder / "model-1.safetensors").unlink()
    model = emptied()
    with pytest.raises(FixkitError, match=r"model-1\.safetensors"):
        load_weights(model, folder)
    assert all((parameter == 77).all() for parameter in model.parameters())


@pytest.mark.parametrize("shard", ["../away.safetensors", "{root}/away.safetensors", "link"])
def test_an_index_cannot_point_outside_its_folder(reference, tmp_path, shard):
    save_model(reference, "away.safetensors")
    index = write_shards(reference, tmp_path / "saved")
    (index.parent / "link").symlink_to(tmp_path / "away.safetensors")
    index.write_text(json.dumps({"weight_map": {"steps": shard.format(root=tmp_path)}}))
    with pytest.raises(FixkitError, match="outside its folder"):
        load_weights(on_meta(), index)


def test_the_links_of_the_hub_cache_are_followed(reference, tmp_path):
    blobs = write_shards(reference, tmp_path / "repo" / "blobs").parent
    snapshot = tmp_path / "repo" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    model = on_meta()
    load_weights(model, snapshot)
    assert same(model, reference)


def test_no_pickle_is_executed():
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": Marker()}, "saved.pt")
    with pytest.raises(FixkitError, match="could run code"):
        load_weights(on_meta(), "saved.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("absent.safetensors", "No such file"),
        ("outputs/typo", "No such file"),
        ("outputs", "no safetensors or torch file"),
        ("pointer.bin", "git lfs pull"),
        ("config.json", "not a shard index"),
        ("someone/model", "pip install huggingface_hub"),
        ("", "empty string"),
        (3, "not from int"),
        ({"epoch": 1}, "no tensors"),
        ({"other": torch.ones(1)}, "No key"),
    ],
)
def test_a_source_that_is_none(source, complaint, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    Path("outputs").mkdir()
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("config.json").write_text("{}")
    with pytest.raises(FixkitError, match=complaint):
        load_weights(on_meta(), source)


@pytest.mark.slow
def test_peak_memory_is_the_model_and_one_tensor():
    script = Path(__file__).parents[3] / "benchmarks" / "load_memory.py"
    command = [sys.executable, script, "--layers", "4", "--json", "--only", "load_weights"]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert len(results) == 2
    for result in results:
        assert result["model"] <= result["peak"] <= result["model"] + result["tensor"]


def test_small_tensors_are_read_without_opening_the_file_for_each(monkeypatch):
    saved = nn.ParameterList(torch.rand(4) for _ in range(50))
    safetensors.torch.save_file(saved.state_dict(), "many.safetensors")
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *a, **k: opened.append(1) or real(*a, **k))
    model = nn.ParameterList(torch.zeros(4) for _ in range(50))
    load_weights(model, "many.safetensors")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert len(opened) == 2
