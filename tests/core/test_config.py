import os
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixkit import Config, ConfigError, Section, load_config
from fixkit.config.schema import valid_keys
from tests.processes import ROOT

YAML = "loss:\n  chunk_tokens: 512\nprecision: false\n"
EXPECTED = Config.model_validate({"loss": {"chunk_tokens": 512}, "precision": False})
KEYS = valid_keys(
    {name: type(section) for name, section in Config() if isinstance(section, Section)}
)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def chunk(source=None):
    return load_config(source).loss.chunk_tokens


def test_the_sources_in_order(monkeypatch):
    assert load_config() == Config()
    write("pyproject.toml", "[tool.fixkit.loss]\nchunk_tokens = 1\n")
    assert chunk() == 1
    write("fixkit.yaml", "loss: {chunk_tokens: 2}")
    assert chunk() == 2
    monkeypatch.setenv("FIXKIT_CONFIG", str(write("other.yaml", "loss: {chunk_tokens: 3}")))
    assert chunk() == 3
    assert chunk({"loss": {"chunk_tokens": 4}}) == 4
    assert chunk({}) is None


def test_the_search_goes_up_to_the_root_of_the_project():
    write("fixkit.yaml", YAML)
    write("inner/pyproject.toml", "not even TOML")
    for folder, expected in [("scripts/deep", 512), ("../../inner/scripts", None)]:
        os.makedirs(folder)
        os.chdir(folder)
        assert chunk() == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML),
        ("a.yaml", YAML.encode("utf-8-sig")),
        ("a.yaml", YAML.encode("utf-16")),
        ("a.yaml", f"# réglages\n{YAML}".encode("cp1252")),
        ("a.yaml", YAML.replace("\n", "\r\n")),
        ("a.yaml", YAML.replace("  ", "\t")),
        ("a.yaml", YAML.replace(" ", "\xa0")),
        ("a.yaml", f"---\n{YAML}...\n"),
        ("a.yaml", "Loss:\n  Chunk-Tokens: '512'\nprecision: off\ninit:\n"),
        ("a.yaml", "loss: {chunk_tokens: 512.0}\nprecision: 'No'\ncollate: true"),
        ("a.yaml", "loss: {chunk_tokens: 0512}\nprecision: 0"),
        ("a.yaml", "loss: {chunk_tokens: 5.12e2}\nprecision: {enabled: OFF}"),
        ("a.yaml", "loss: {chunk_tokens: 0x200, <<: &on {enabled: 1}}\nprecision: no\ninit: *on"),
        ("a.yaml", '{"loss": {"chunk_tokens": 512}, "precision": false}'),
        ("mes réglages/a.JSON", '\ufeff{"loss":{"chunk_tokens":512},"precision":false}'),
        ("a.toml", "precision = false\r\n[loss]\r\nchunk-tokens = 512\r\n"),
        ("a.toml", "[tool.fixkit]\nprecision = false\nloss.chunk_tokens = 512\n"),
    ],
)
def test_files_as_people_save_them(name, content):
    assert load_config(write(name, content)) == EXPECTED


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.toml"])
def test_an_empty_file_means_the_defaults(name):
    assert load_config(write(name, "\n")) == Config()


def test_relative_paths_start_at_the_file(tmp_path):
    write("conf/weights/model.safetensors", "")
    config = load_config(write("conf/a.yaml", "init: {weights: weights}\nreport: {path: r.json}"))
    assert Path(config.init.weights) == tmp_path / "conf/weights"
    assert config.report.path == tmp_path / "conf/r.json"


@pytest.mark.parametrize("name", ["1.10", "007", "2025-01-31", "5e-5", "mes données/run 1"])
def test_a_folder_s_name_stays_as_typed(name, tmp_path):
    write(f"{name}/model.safetensors", "")
    config = load_config(write("a.yaml", f"init:\n  weights: {name}"))
    assert config.init.weights == tmp_path / name


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("home/a.yaml", "report: {path: ~/r.json}")
    assert load_config("~/a.yaml").report.path == tmp_path / "home/r.json"


def test_a_choice_in_any_letter_case():
    config = load_config(write("a.yaml", "precision: {BF16-Updates: Stochastic}"))
    assert config.precision.bf16_updates == "stochastic"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", "loss:\n  chunk_token: 5", "'loss.chunk_token'.* is 'loss.chunk_tokens'"),
        ("a.yaml", "tokeniser: false", "'tokeniser'.* is 'tokenizer'"),
        ("a.yaml", "loss:\nchunk_tokens: 5", "'chunk_tokens'.* is 'loss.chunk_tokens'"),
        ("pyproject.toml", "[tool.fixkit]\nlos = false", "'los'.* is 'loss'"),
        ("pyproject.toml", "[tool.other]", r"no \[tool.fixkit\]"),
        ("a.yaml", "loss: {chunk_tokens: 0}", "'loss.chunk_tokens' is 0.*greater than 0"),
        ("a.yaml", "loss: {chunk_tokens: no}", "give a number"),
        ("a.yaml", "loss: false\nloss: true", "'loss' is given twice"),
        ("a.yaml", "loss: false\nLoss: true", "'loss' is given twice"),
        ("a.json", '{"loss": false, "loss": true}', "'loss' is given twice"),
        ("a.yaml", "loss: [\n", "not valid YAML.*line 2"),
        ("a.yaml", "loss:\n\thead: a\n  chunk_tokens: 5", "both tabs and spaces"),
        ("a.yaml", "loss = false", "suffix .toml"),
        ("a.yaml", "loss: !!python/object/apply:print [1]", "not valid YAML"),
        ("a.yaml", "[" * 5000, "nested too deeply"),
        ("a.json", "[" * 500_000, "nested too deeply"),
        ("a.toml", "\n" + "a." * 500_000 + "a = 1", "nested too deeply on line 2"),
        ("a.toml", "x = {" + '"a" . ' * 100_000 + "a = 1}", "nested too deeply"),
        ("a.yaml", "#" * 2**21, "larger than 1 MiB"),
        ("a.yaml", ALIASES, r"\*a13 on line 15 it passes 100,000 values"),
        ("a.yaml", "init: &a {weights: *a}", "inside itself"),
        ("a.yaml", "loss: {chunk_tokens: 5e-5}", "chunk_tokens.*not a whole number"),
        ("a.yaml", "loss: [head]", "In 'loss', give its settings as keys"),
        ("a.yaml", "precision: {bf16_updates: fp64}", "is 'fp64'.*'stochastic'"),
        ("a.yaml", "report: {path: ~nobody-at-all/r.json}", "unknown user"),
        ("a.yaml", "report: {path: .}", "is a folder"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_file_and_the_cause(name, content, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load_config(write(name, content))
    assert name in str(error.value)


def test_a_missing_file_is_an_error_not_the_defaults(monkeypatch):
    with pytest.raises(ConfigError, match=r"nowhere\.yaml: No such file"):
        load_config("nowhere.yaml")
    for name in ("nowhere.yaml", "~nobody-at-all/a.yaml", "x" * 5000):
        with pytest.raises(ConfigError, match="Cannot read"):
            load_config(name)
        monkeypatch.setenv("FIXKIT_CONFIG", name)
        with pytest.raises(ConfigError, match="FIXKIT_CONFIG names"):
            load_config()


def test_the_constructor_gives_the_same_errors():
    with pytest.raises(ConfigError, match=r"'loss\.chunk_tokens'"):
        Config(loss={"chunk_token": 5})


WORDS = [key.rpartition(".")[2] for key in KEYS]
PIECES = [*WORDS, ": ", "\n", "  ", "- ", "{", "}", "[", "]", "&a ", "*a", "~", "1", "no", "\0"]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12))
def test_any_text_gives_a_config_or_our_error(tmp_path_factory, pieces):
    path = write(tmp_path_factory.getbasetemp() / "any.yaml", "".join(pieces))
    try:
        outcome = load_config(path)
    except ConfigError as error:
        outcome = error
    assert isinstance(outcome, Config) or "any.yaml" in str(outcome)


VALUES = [
    *("1", "-1", "0.5", "5e-5", "1e999", "nan", "true", "off", "null", "2025-01-31", "~", "~x/y"),
    *('""', '"é"', r'"\u0000"', r'"\u001b[2J"', r'"\ud800"', r'"\UFFFFFFFF"', r'"C:\Users"'),
    *("[]", "[[1]]", "{}", r'{"\u001b[2J": 1}', "{[a]: 1}", "{<<: 1}", "=", "9" * 5000),
    *("0x" + "f" * 5000, "!!bool x", "!!binary aGk=", "!!set {a}", "!!int [1]", "*a"),
]
LINES = {"yaml": "{}:\n  {}: {}", "toml": "{}.{} = {}", "json": '{{"{}": {{"{}": {}}}}}'}


@pytest.mark.parametrize("suffix", LINES)
def test_any_value_gives_a_config_or_an_error_that_prints_as_text(suffix):
    rng = random.Random(0)
    keys = [key.split(".") for key in KEYS if "." in key]
    for value in VALUES:
        for key in [["init", "weights"], ["report", "path"], *rng.sample(keys, 3)]:
            try:
                outcome = load_config(write(f"a.{suffix}", LINES[suffix].format(*key, value)))
            except ConfigError as error:
                outcome = str(error)
            assert isinstance(outcome, Config) or outcome.isprintable(), (key, value)


def test_every_key_is_documented():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    keys = [key for key in KEYS if not key.endswith(".enabled")]
    assert [key for key in keys if f"`{key}`" not in docs] == []
