"""``fixkit doctor --data`` reads files as people save them, and names the line of a bad one."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fixkit.commands.cli import app
from fixkit.commands.doctor import shared_memory
from fixkit.commands.doctor.data_file import read_rows

ROWS = [
    {"instruction": 'Say "é", twice', "input": "", "output": "é\né\u2028"},
    {"instruction": "Allergies?", "input": "N/A", "output": "None"},
]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}
TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
CSV = 'instruction,input,output\n"Say ""é"", twice",,"é\né\u2028"\nAllergies?,N/A,None\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def _no_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)


def saved(name, text):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(name)


def doctor(name, text):
    arguments = ["doctor", "--data", str(saved(name, text))]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split("\nData ")[1].split())


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.csv", CSV, [2, 4]),
        ("a.CSV", f"\n{CSV}\n,,\n".replace("\nAll", "\n\nAll"), [3, 6]),
        ("a.csv", f"My data,,\n\n{CSV}", [4, 6]),
        ("a.csv", CSV.replace(",", ";").replace('"; ', '", '), [2, 4]),
        ("a.csv", CSV.replace(",", ", ").replace(",  ", ", "), [2, 4]),
        ("a.jsonl", LINES, [1, 2]),
        ("a.jsonl", LINES.replace("}\n", "}\n\n").strip(), [1, 3]),
        ("a.json", LINES, [1, 2]),
        ("a.jsonl", json.dumps(ROWS), [1, 1]),
        ("a.json", json.dumps(ROWS, indent=1), [2, 7]),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1), [4, 9]),
        ("a.json", json.dumps({"train": ROWS[:1], "test": ROWS[1:]}, indent=1), [3, 10]),
        ("a.json", json.dumps(COLUMNS), [1, 1]),
        ("a.json", json.dumps({k: dict(enumerate(v)) for k, v in COLUMNS.items()}), [1, 1]),
    ],
)
def test_each_way_of_saving_gives_the_same_samples(name, text, lines, bom, ending):
    path = saved(name, bom + text.replace("\n", ending))
    assert list(read_rows(path, ["instruction"])) == list(zip(lines, ROWS, strict=True))


def test_a_long_cell_is_read_and_shown_in_part():
    code, text = doctor("a.csv", f"prompt,completion\n{'word ' * 60_000},yes\n")
    assert code == 0
    assert "299,600 more" in text


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", CSV.encode("cp1252", "replace"), "Line 2 is not UTF-8"),
        ("a.csv", CSV + "a,b,c,d\n", "Line 5 has 4 cells"),
        ("a.csv", CSV + 'a,"b\nc,d,e\n', "line 5 is not valid CSV"),
        ("a.csv", "text,text\na,b\n", "Line 1 has the column 'text' twice"),
        ("a.csv", "left,right\na,b\n", "Line 2: Its columns are 'left', 'right'"),
        ("a.csv", "messages\n\"[{'role': 'user'}]\"\n", "Line 2: 'messages' is text, but not JSON"),
        ("a.jsonl", LINES + '{"text": "a"\n' + LINES, "Line 3 is not valid JSON"),
        ("a.jsonl", LINES + '{"instruction": "a", "output": null}', "Line 3: Its 'output'"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}\n7', "Line 1: Message 0"),
        ("a.jsonl", '{"input_ids": [1, "a"]}', "Line 1: Its 'input_ids'"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [3]}', "not aligned"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "Line 3 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "no samples"),
        ("a.xlsx", "", ".csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(name, text, words):
    code, printed = doctor(name, text)
    assert code == 1
    assert words in printed


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", CSV, "2 samples. Nothing was tokenized"),
        ("a.csv", CSV + "q,,\nr,,\n", "Line 5 and 1 more: It has no answer"),
        ("a.csv", "Question,Answer\nq,a\n", "'question' is read as the prompt"),
        ("a.json", '{"text": "a", "tags": ["b", "c"]}', "1 sample."),
        ("a.jsonl", '[{"role": "user", "content": "q"}, {"role": "AI", "content": "a"}]', "'AI'"),
        ("a.jsonl", json.dumps({"chosen": TURNS, "rejected": TURNS}), "Only 'chosen' is checked"),
        ("a.json", json.dumps({"prompt": TURNS[:1], "completion": TURNS[1:]}), "1 sample."),
        ("a.json", '{"input_ids": [5, 6], "attention_mask": [true, true]}', "1 sample."),
        ("a.csv", "text,label\ngood,positive\n", "No problem"),
        ("a.json", '{"input_ids": [5, 6, 7, 8, 9], "labels": [6, 7, 8, 9, 2]}', "shifted twice"),
    ],
)
def test_a_file_that_can_be_trained_on_passes(name, text, words):
    code, printed = doctor(name, text)
    assert code == 0
    assert words in printed


def test_the_users_text_stays_text():
    _, printed = doctor("a.jsonl", json.dumps({"text": "[red]a[/b] :smile: \x1b[2J \ud83d"}))
    assert "[red]a[/b] :smile: \\x1b[2J \\ud83d" in printed
