import json
import multiprocessing
import sys
from xml.etree import ElementTree

import pytest

from fixkit import Finding, FixkitError, Report, load_config
from tests.processes import run

FIXED = Finding("loss", "fixed", "Seen.", "Done.", "loss.chunk_tokens")
QUIET = Finding("loss", "not_needed", "Nothing.")
WARNING = Finding("init", "warning", "[/INST] and [bold]é\x1b[2J stay text.")


def report_with(**settings):
    return Report(load_config({"report": settings}).report)


def test_repeats_are_dropped_and_not_needed_yields():
    report = Report()
    report.add(QUIET, FIXED, FIXED, QUIET, WARNING)
    assert report.findings == [WARNING, FIXED]


def test_a_finding_replaces_an_earlier_one_on_its_topic():
    report = Report()
    later = Finding("loss", "not_needed", "Later.", topic="head")
    report.add(Finding("loss", "warning", "Earlier.", topic="head"), later)
    assert report.findings == [later]


def test_it_prints_once_and_then_only_news(capsys):
    report = Report()
    report.add(FIXED)
    for _ in range(2):
        report.publish()
        report.add(FIXED, WARNING, Finding("collate", "not_needed", "Late."))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("Seen. Done. [loss.chunk_tokens]") == 1
    assert printed.err.count("[/INST] and [bold]é\\x1b[2J stay text.") == 1
    assert "Late" not in printed.err


def test_only_rank_zero_prints_and_writes(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "1")
    report = report_with(path="report.json")
    report.add(FIXED)
    report.publish()
    assert capsys.readouterr().err == ""
    assert not (tmp_path / "report.json").exists()


def test_the_json_file_follows_the_run(capsys, tmp_path):
    report = report_with(path="out/report.json", enabled=False)
    report.add(FIXED)
    report.publish()
    report.add(WARNING)
    data = json.loads((tmp_path / "out/report.json").read_text())
    assert capsys.readouterr().err == ""
    assert data["format_version"] == 1
    assert data["findings"][0]["message"] == WARNING.seen
    assert data["findings"][1] == {
        "fix": "loss",
        "status": "fixed",
        "seen": "Seen.",
        "done": "Done.",
        "setting": "loss.chunk_tokens",
        "topic": "",
        "effect": "none",
        "saved_bytes": 0,
        "message": "Seen. Done.",
    }


def test_a_file_that_cannot_be_written_is_named_and_ends_no_run(capsys, tmp_path):
    (tmp_path / "file").touch()
    report = report_with(path="file/report.json")
    report.publish()
    assert "Cannot write the report" in capsys.readouterr().err
    with pytest.raises(FixkitError, match="Cannot write the report"):
        report.write_json("file/report.json")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_findings_come_back_from_a_worker(method):
    report = Report()
    worker = multiprocessing.get_context(method).Process(target=report.relay(), args=[WARNING])
    worker.start()
    worker.join()
    assert report.findings == [WARNING]


def test_a_not_needed_about_one_key_stays_beside_a_finding_on_another():
    unchunked = Finding("loss", "not_needed", "Not chunked.", setting="loss.head")
    for order in ([unchunked, FIXED], [FIXED, unchunked]):
        report = Report()
        report.add(*order)
        assert report.findings == order


def test_the_summary_sorts_findings_by_effect_and_prints_once(capsys):
    report = Report()
    report.add(
        Finding("loss", "fixed", "Large.", setting="loss", effect="same_result", saved_bytes=2**21),
        Finding("precision", "fixed", "It was fp16. More.", effect="rescued"),
        Finding("collate", "fixed", "No EOS.", "", "collate.restore_eos", effect="changed_result"),
        Finding("theirs", "fixed", "Something."),
        WARNING,
    )
    report.close()
    report.close()
    summary = json.loads(report.to_json())["summary"]
    lines = summary.pop("text").splitlines()
    assert summary == {
        "mode": "fix",
        "changed_result": ["collate.restore_eos"],
        "rescued": ["precision"],
        "saved_bytes": 2**21,
        "needs_attention": ["init"],
    }
    signs = ["No EOS.", "fp16. [precision]", "[theirs]", "2.0 MiB", "[init]"]
    assert all(sign in line for sign, line in zip(signs, lines, strict=True))
    printed = capsys.readouterr().err
    assert printed.count("fixkit summary") == 1
    assert "\x1b" not in printed


def test_a_notebook_gets_a_table_in_which_text_stays_text():
    report = Report()
    text = "<script>alert(1)</script> & <s> cost $1 or $2"
    report.add(
        Finding("<b>", "warning", text), Finding("collate", "not_needed", text, topic="sample")
    )
    table = ElementTree.fromstring(report._repr_html_())
    assert {node.tag for node in table.iter()} == {"div", "table", "tr", "th", "td", "pre", "span"}
    cells = ["".join(cell.itertext()) for cell in table.iter("td")]
    assert cells == ["<b>", "warning", "none", text, ""]
    assert "".join(table.find("pre").itertext()) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "findings", ["", "Finding('loss', 'fixed', 'Seen.')"], ids=["summary", "rows"]
)
def test_the_first_print_of_a_process_draws_no_random_number(findings):
    script = f"""
import random, sys
state = random.getstate()
from fixkit import Finding, Report
report = Report()
report.add({findings})
assert "rich.style" not in sys.modules
report.close()
assert random.getstate() == state
"""
    assert "fixkit summary" in run(sys.executable, "-c", script).stderr
