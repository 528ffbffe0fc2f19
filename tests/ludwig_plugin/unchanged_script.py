"""Uses Ludwig's API and its commands as they are, and writes down what the model receives."""

import json
import sys
from pathlib import Path

import ludwig.cli
import yaml
from ludwig.api import LudwigModel

from tests.ludwig_plugin import tiny

seen = {}


def command(name, *options):
    sys.argv = ["ludwig", name, "--dataset", "rows.csv", "--output_directory", name, *options]
    with tiny.recording() as seen[name]:
        ludwig.cli.main()


command("predict", "--model_path", "results/experiment_run/model")
command("evaluate", "--model_path", "results/experiment_run/model")
command("experiment", "--config", "config.yaml")
settings = yaml.safe_load(Path("config.yaml").read_text())
del settings["fixkit"]
with tiny.recording() as seen["script"]:
    LudwigModel(settings).train("rows.csv", **tiny.NO_FILES)

rows = {
    name: {"prompts": one.prompts, "rows": one.rows() if one.batches else []}
    for name, one in seen.items()
}
Path("seen.json").write_text(json.dumps(rows))
