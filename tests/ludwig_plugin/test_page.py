"""The code of docs/ludwig.md."""

from pathlib import Path

import yaml
from ludwig.api import LudwigModel

import fixkit
import fixkit_ludwig
from tests.ludwig_plugin import tiny
from tests.pages import blocks, run_block


def test_every_block_runs(base):
    assert len(blocks("ludwig.md", "python")) == 1
    settings = tiny.config(base("falcon"), preprocessing={"split": {"probabilities": [1, 0, 0]}})
    settings["preprocessing"]["split"]["type"] = "random"
    Path("config.yaml").write_text(yaml.safe_dump(settings) + blocks("ludwig.md", "yaml")[0])
    tiny.ROWS.to_csv("rows.csv", index=False)
    names = {"LudwigModel": LudwigModel, "fixkit": fixkit, "fixkit_ludwig": fixkit_ludwig}
    names = run_block("ludwig.md", 0, **names)
    assert "no BOS" in tiny.topics(names["report"], "fixed")
    assert len(tiny.responses(names["model"])) == len(tiny.ROWS)
