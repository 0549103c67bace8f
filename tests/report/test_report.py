import ast
import dataclasses
import io
import json
import pickle
import re
from html.parser import HTMLParser
from pathlib import Path

import jsonschema
import pytest
from rich.console import Console

import graphfix
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.measures import Profile, Tuning
from graphfix.report.report import Report
from graphfix.report.terminal import SCREEN_LINES

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "graphfix/report/report.schema.json").read_text())

# As version 1 wrote it. It has to open in every later release.
VERSION_1 = """{"version": 1, "target": "gpu", "notes": ["a note"], "applied": false, "findings": [
  {"code": "no-kernel", "severity": "falls back to the host", "action": "pinned", "message": "m",
   "node": "a\\u001b[31m", "op": "Softplus", "function": null, "source": "model.py:3",
   "rule": "pin", "reasons": ["r"], "advice": null, "dropped_checks": []}]}"""


def finding(node, severity=Severity.HOST, action=Action.REWRITTEN, op="Op", **fields):
    return Finding("no-kernel", severity, action, f"{op} has no kernel", node, op, **fields)


def places(text):
    return [line for line in text.splitlines()[1:] if line and not line.startswith(" ")]


@pytest.fixture(scope="module")
def large():
    """500 findings at 500 lines. The one crash and the one rare op come last."""
    severities = [Severity.HARMLESS, Severity.SLOW, Severity.MEMORY, Severity.HOST]
    findings = [
        finding(f"layer_{i}/{'long_scope/' * 12}op", severities[i % 4], source=f"model.py:{i}")
        for i in range(498)
    ]
    findings.append(finding("rare", op="Rare", source="model.py:900"))
    findings.append(finding("fatal", Severity.CRASH, Action.LEFT, source="model.py:999"))
    return Report("gpu", findings, [f"note {i}" for i in range(30)])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)
    return Terminal()


def test_findings_are_grouped_by_line_and_the_worst_comes_first():
    report = Report(
        "gpu",
        [
            finding("a", Severity.SLOW, source="m.py:1"),
            finding("b", source="m.py:2", rule="mend"),
            finding("c", source="m.py:2", rule="mend"),
            finding("d", action=Action.PINNED, source="m.py:3", reasons=("why",), advice="this"),
            finding("e", Severity.CRASH, source="m.py:1", dropped_checks=("ids are sorted",)),
        ],
        applied=False,
    )
    assert str(report).splitlines() == [
        "graphfix, target gpu: 4 would be rewritten, 1 would be pinned; 1 problem left for you",
        "  crashes: 1, falls back to the host: 3, runs slowly: 1",
        "",
        "m.py:1",
        "  crashes: Op has no kernel [no-kernel]",
        "    at e",
        "    would be rewritten",
        "    not checked without validate: ids are sorted",
        "  runs slowly: Op has no kernel [no-kernel]",
        "    at a",
        "    would be rewritten",
        "",
        "m.py:3",
        "  falls back to the host: Op has no kernel [no-kernel]",
        "    at d",
        "    would be pinned",
        "    because why",
        "    you can: this",
        "",
        "m.py:2",
        "  falls back to the host: Op has no kernel [no-kernel]",
        "    at b and 1 more",
        "    would be rewritten by mend",
    ]
    assert [f.node for f in report.remaining] == ["d"]


def test_without_lines_the_name_scopes_are_the_places():
    findings = [finding("a/b/x"), finding("a/c/x"), finding("x", function="f"), finding("x")]
    assert places(str(Report("gpu", findings))) == [
        "scope a/b",
        "scope a/c",
        "function f",
        "top level",
    ]
    deep = [finding("a/b/c/d/x"), finding("gradient_tape/a/b/c/e/x")]
    assert places(str(Report("gpu", deep))) == ["scope a/b/c"]
    many = [finding(f"{half}/layer_{i}/x") for half in ("encoder", "decoder") for i in range(50)]
    assert places(str(Report("gpu", many))) == ["scope encoder", "scope decoder"]


def test_an_empty_report_is_one_line():
    assert str(Report("xla")) == "graphfix, target xla: nothing to do"


def test_500_findings_fit_on_a_screen_and_none_is_lost(large):
    text = str(large)
    assert len(text.splitlines()) <= SCREEN_LINES
    assert places(text)[0] == "model.py:999" and "model.py:900" in places(text)
    others = int(re.search(r"^and (\d+) more; -v shows all", text, re.M)[1])
    assert text.count("    at ") + others == 500
    assert sum(map(int, re.findall(r": (\d+) rewritten \(", text))) == others


def test_harmless_findings_of_one_kind_are_shown_once_and_tallied():
    findings = [
        finding(f"n{i}", Severity.HARMLESS, Action.LEFT, source=f"m.py:{i}") for i in range(4)
    ]
    text = str(Report("gpu", findings))
    assert text.startswith("graphfix, target gpu: 4 left alone\n")
    assert places(text) == ["m.py:0", "and 3 more; -v shows all"]


def test_what_is_left_for_the_user_is_not_crowded_out_by_worse_that_is_mended():
    findings = [finding("n", Severity.CRASH, source=f"m.py:{i}") for i in range(50)]
    findings.append(finding("loop", Severity.SLOW, Action.LEFT, source="m.py:99", advice="this"))
    text = str(Report("gpu", findings))
    assert places(text)[0] == "m.py:0" and "you can: this" in text


def test_a_long_name_gives_up_its_function_before_its_own_middle():
    name = "scope/" * 12 + "Op"
    assert f"at {name}\n" in str(Report("gpu", [finding(name, function="f" * 30, source="m.py:1")]))


def test_verbose_names_every_node_and_note(large):
    text = large.text(verbose=True)
    assert all(f"at {f.node} (" in text for f in large.findings)
    assert text.count("note: ") == 30


def test_a_terminal_gets_colour_and_no_more_lines_than_it_has(large, terminal):
    large.show(file=terminal)
    lines = re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue()).splitlines()
    assert "\x1b[1;31mcrashes" in terminal.getvalue()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80


def test_a_pipe_gets_plain_text_in_any_encoding(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    report = Report("gpu", [finding("né" + "x" * 200)])
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    report.show(verbose=True, file=pipe)
    pipe.seek(0)
    assert pipe.read() == report.text(verbose=True).replace("é", r"\xe9") + "\n"


def test_a_name_from_a_graph_cannot_drive_the_terminal(terminal):
    name = "[blink]:smile:\x1b]0;title\x07\n\u202e"
    report = Report("gpu", [finding(name, source=name, reasons=(name,))], [name])
    report.show(file=terminal)
    Console(file=terminal).print(report)
    for text, count in ((str(report), 4), (terminal.getvalue(), 8)):
        assert text.count(r"[blink]:smile:\x1b]0;title\x07\n\u202e") == count
        assert "\x1b]" not in text


def test_a_notebook_gets_sections_in_which_names_are_text(large):
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    name = "<img src=x>"
    parser.feed(Report(name, [finding(name, op=name, source=name)], [name])._repr_html_())
    assert "details" in tags and "img" not in tags and "".join(texts).count(name) == 5
    assert "and 300 more" in large._repr_html_()


def test_a_stored_report_opens_whole():
    report = Report.from_json(VERSION_1)
    assert json.loads(report.to_json()) == json.loads(VERSION_1)
    assert report.findings[0].reasons == ("r",) and report.problems == report.findings
    assert pickle.loads(pickle.dumps(report)) == report


def test_fields_of_a_later_release_are_ignored():
    later = VERSION_1.replace('"notes"', '"new": 1, "notes"').replace('"op"', '"new": 1, "op"')
    assert Report.from_json(later) == Report.from_json(VERSION_1)


def test_the_schema_describes_all_that_is_written(large):
    placed = dataclasses.replace(large.findings[0], layer="dense", others=("b",), share=0.0)
    measures = {"tuning": Tuning(), "profile": Profile("CPU", None, 0.1, {"MatMul": 0.5})}
    whole = dataclasses.replace(large, findings=[placed, *large.findings], **measures)
    written = json.loads(whole.to_json())
    assert Report.from_json(whole.to_json()) == whole
    jsonschema.validate(written, SCHEMA)
    jsonschema.validate(json.loads(VERSION_1), SCHEMA)
    described = SCHEMA["$defs"]["finding"]["properties"]
    assert list(SCHEMA["properties"]) == list(written)
    assert list(described) == [field.name for field in dataclasses.fields(Finding)]
    assert described["severity"]["enum"] == list(Severity)
    assert described["action"]["enum"] == list(Action)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 1}',
        VERSION_1.replace('"version": 1', '"version": 99'),
        VERSION_1.replace('"m"', "3"),
        VERSION_1.replace('["r"]', "[3]"),
        VERSION_1.replace('"pinned"', '"eaten"'),
    ],
    ids=["empty", "list", "partial", "newer", "number", "numbers", "action"],
)
def test_what_is_no_report_is_refused(text):
    with pytest.raises(graphfix.InputError, match="not a graphfix report"):
        Report.from_json(text)


def codes_in_the_source():
    """The literals that are passed as a `code: str`, or returned after a Severity."""
    paths = [path for folder in ("graphfix", "passes") for path in (ROOT / folder).rglob("*.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    positions, constants, given = {"Obstacle": 0, "_Rewrite": 1}, {}, []
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            parameters = [ast.unparse(arg) for arg in node.args.args if arg.arg != "self"]
            if "code: str" in parameters:
                positions[node.name] = parameters.index("code: str")
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
            constants[ast.unparse(node.targets[0])] = node.value
    for node in nodes:
        if isinstance(node, ast.Call):
            position = positions.get(getattr(node.func, "attr", getattr(node.func, "id", "")))
            given += [] if position is None else node.args[position : position + 1]
        elif isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
            given += (
                node.value.elts[1:2] if ast.unparse(node.value)[1:].startswith("Severity.") else []
            )
    given = [constants.get(ast.unparse(value), value) for value in given]
    return {value.value for value in given if isinstance(value, ast.Constant)}


def test_the_table_of_codes_is_in_step_with_the_source():
    section = (ROOT / "docs/report.md").read_text().partition("## Codes")[2].partition("\n## ")[0]
    documented = re.findall(r"^\| `([a-z0-9-]+)` \|", section, re.M)
    assert sorted(documented) == sorted(codes_in_the_source())
