"""What holds for each file in examples/reproductions, and helpers for the tests of its patches."""

import ast
import contextlib
import importlib.util
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fixkit
from fixkit.fixes.init.plugin import fixkit_watch_imports
from tests.pages import text_of
from tests.processes import ROOT

WEIGHTING = "loss.weigh_by_tokens"
SETTINGS = {"accumulation": WEIGHTING, "last_window": WEIGHTING}
SETTINGS |= {"padding": "collate", "splitting": "collate"}


@contextlib.contextmanager
def updates():
    """Yield a list that gets the trained weights after each optimizer step."""
    weights = []

    def note(optimizer, *_):
        tensors = [p.detach() for group in optimizer.param_groups for p in group["params"]]
        whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        whole.sort(key=torch.Tensor.dim)  # Trainer puts the vectors in a group of their own.
        weights.append(torch.cat([tensor.flatten() for tensor in whole]))

    with register_optimizer_step_post_hook(note):
        yield weights


def weights_after(train, patch=None):
    """Return the weights that ``train()`` ends with."""
    with patch or contextlib.nullcontext(), updates() as weights:
        train()
    return weights[-1]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def ragged(lengths, prompts=None):
    """Return samples of random tokens, which have no labels for their first ``prompts`` tokens."""
    generator, samples = torch.Generator().manual_seed(0), []
    for length, prompt in zip(lengths, prompts or [1] * len(lengths), strict=True):
        ids = torch.randint(3, 500, (length,), generator=generator)
        labels = ids.masked_fill(torch.arange(length) < prompt, -100)
        samples.append({"input_ids": ids, "labels": labels})
    return samples


def gpt2():
    """Return a model with a tied head and absolute positions, with the same weights each time."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))


def one_at_a_time(model, samples, lr=0.1):
    """Return the weights after a step of SGD on the mean over all label tokens, with no padding."""
    counts = [int(sample["labels"][1:].ne(-100).sum()) for sample in samples]
    for sample, count in zip(samples, counts, strict=True):
        if count:
            loss = model(**{key: value[None] for key, value in sample.items()}).loss
            (loss * count / sum(counts)).backward()
    return weights_after(torch.optim.SGD(model.parameters(), lr).step)


@contextlib.contextmanager
def largest_saved():
    """Yield a list whose maximum is the size of the largest tensor that backward has kept."""
    sizes = [0]

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


@contextlib.contextmanager
def restoring(*classes):
    """Undo the block's changes to these classes."""
    before = [dict(vars(kind)) for kind in classes]
    try:
        yield
    finally:
        for kind, attributes in zip(classes, before, strict=True):
            for name, value in list(vars(kind).items()):
                if name not in attributes:
                    delattr(kind, name)
                elif value is not attributes[name]:
                    setattr(kind, name, attributes[name])


class Reproductions:
    """The tests of one file.

    Attributes:
        script: Its module.
        section: The heading of its table in docs/upstreaming.md.
        package: The framework's package.
        absent: The faults that the installed version does not have.
        left: The faults that fixkit alone leaves as they are.
    """

    absent = left = frozenset()

    def patch_classes(self):
        """Return a context in which the framework is as under ``fixkit run``."""
        raise NotImplementedError

    @contextlib.contextmanager
    def with_fixkit(self):
        """Yield a list that, after the block, has the findings of its runs."""
        reports, findings, add = [], [], fixkit.Report.add

        def note(report, *found):
            reports.append(report)
            add(report, *found)

        with restoring(torch.nn.Module), self.patch_classes():
            fixkit_watch_imports()["torch"](torch)
            with mock.patch.object(fixkit.Report, "add", note):
                yield findings
        findings += {found for report in reports for found in report.findings}

    def test_the_framework_has_the_fault(self, fault):
        present, seen = self.script.FAULTS[fault]()
        assert present == (fault not in self.absent), seen

    def test_the_patch_fixes_it_and_fixkit_then_does_nothing(self, fault, monkeypatch, capsys):
        monkeypatch.setattr(sys, "argv", ["script", "--patched", fault])
        with updates() as patch_alone:
            self.script.main()
        assert f"{fault}: absent." in capsys.readouterr().out

        setting = SETTINGS.get(fault, fault)
        if fault in ("loss", "accumulation"):  # These logits are too small for the default.
            Path("fixkit.yaml").write_text("loss: {chunk_tokens: 8}")

        def acted(findings):
            rows = [found for found in findings if found.setting.startswith(setting)]
            return [found for found in rows if found.status != "not_needed"]

        with self.with_fixkit() as findings:
            self.script.FAULTS[fault]()
        assert bool(acted(findings)) == (fault not in self.absent | self.left)

        with self.script.patched(fault), self.with_fixkit() as findings, updates() as both:
            present, seen = self.script.FAULTS[fault]()
        assert not present, seen
        assert not acted(findings)
        assert not [found for found in findings if found.status in ("warning", "stopped")]
        if setting != WEIGHTING and fault != "health":  # There fixkit has no step to speak of.
            assert {found.status for found in findings if found.fix == setting} == {"not_needed"}
        assert_close(both, patch_alone)

    def test_the_patch_is_short_and_stands_alone(self, fault):
        text = self.patch_file(fault).read_text()
        assert len(text.splitlines()) <= 50
        assert "Left to fixkit: " in ast.get_docstring(tree := ast.parse(text))
        assert "fixkit" not in "".join(map(ast.unparse, tree.body[1:]))
        assert not re.search(r"^(from|import) (\.|examples|patches|in_)", text, re.MULTILINE)

    def test_the_page_has_the_fault_with_its_place_and_patch(self, fault):
        place, patch = self.rows()[fault]
        assert (ROOT / "docs" / patch).resolve() == self.patch_file(fault)
        folder = Path(importlib.util.find_spec(self.package).origin).parent
        for file, name in re.findall(r"`(\S+\.py)`: `(\S+)`", place) or pytest.fail(place):
            scope = ast.parse((folder / file).read_text())
            for part in name.split("."):
                scope = next((n for n in scope.body if getattr(n, "name", "") == part), None)
                assert scope, f"{file} has no {name}"

    def test_the_page_and_the_patches_have_no_other_fault(self):
        assert list(self.rows()) == list(self.script.FAULTS)
        files = set(self.patch_file("any").parent.glob(self.patch_file("*").name))
        assert files == set(map(self.patch_file, self.script.FAULTS))

    def test_an_unknown_fault_is_refused_with_the_choices(self, monkeypatch, capsys):
        monkeypatch.setattr(sys, "argv", ["script", "lose", "--patched"])
        with pytest.raises(SystemExit):
            self.script.main()
        assert "Choose from: loss, " in capsys.readouterr().err

    def pytest_generate_tests(self, metafunc):
        if "fault" in metafunc.fixturenames:
            metafunc.parametrize("fault", self.script.FAULTS)

    def patch_file(self, fault):
        script = Path(self.script.__file__).resolve()
        return script.parent / "patches" / f"{script.stem.removeprefix('in_')}_{fault}.py"

    def rows(self):
        text = text_of("upstreaming.md").split(f"\n## {self.section}\n")[1].split("\n## ")[0]
        rows = re.findall(r"^\| \[`(\w+)`\]\((\S+)\) \|[^|]+\|([^|]+)\|", text, re.MULTILINE)
        return {fault: (place, patch) for fault, patch, place in rows}
