"""LoRA on a model whose tokenizer has no BOS and no pad token, in a real Jupyter kernel."""

import os
import sys

import pytest

from tests.processes import ROOT

manager = pytest.importorskip("jupyter_client.manager")
pytestmark = pytest.mark.slow

SETUP = """
import torch
from ludwig.api import LudwigModel
from tests.ludwig_plugin import tiny
config = tiny.config(tiny.save_base("base", "falcon"), adapter={"type": "lora"})
"""
TRAIN = """
model = LudwigModel(dict(config))
tiny.train(model)
assert any(w.any() for name, w in tiny.weights(model).items() if "lora_B" in name)
assert len(tiny.responses(model)) == len(tiny.ROWS)
"""


@pytest.fixture
def cell(tmp_path):
    """Runs a cell, and returns the kernel's reply and what the cell's last line shows."""
    kernel = manager.KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(env={**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)})
    client = kernel.client()

    def run(code):
        shown = {}
        reply = client.execute_interactive(
            code,
            timeout=600,
            output_hook=lambda message: shown.update(message["content"].get("data", {})),
        )
        return reply["content"].get("evalue"), shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_extension_rescues_the_cell_that_failed(cell):
    assert cell(SETUP)[0] is None
    assert "must be Tensor, not bool" in cell(TRAIN)[0]
    assert cell("%load_ext fixkit")[0] is None
    patched = "assert not hasattr(vars(LudwigModel)['__init__'].__wrapped__, '__wrapped__')"
    again = "import fixkit\nfixkit.enable({'loss': {'chunk_tokens': 7}})\n%reload_ext fixkit"
    assert cell(f"{again}\n{patched}")[0] is None
    assert cell(TRAIN)[0] is None
    error, shown = cell("fixkit.Session.of(model).report")
    assert error is None
    assert cell("assert fixkit.Session.of(model).config.loss.chunk_tokens == 7")[0] is None
    assert "<table" in shown["text/html"]
