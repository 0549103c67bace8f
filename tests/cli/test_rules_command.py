"""`graphfix rules`, and the page that lists the rules."""

from pathlib import Path

import graphfix
from graphfix.cli.main import main
from graphfix.engine.coverage import manual_page
from graphfix.engine.registry import all_passes, all_rules

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"


def printed(capsys):
    assert main(["rules"]) == 0
    return capsys.readouterr().out


def rows(text):
    table = [line.strip("|").split(" | ") for line in text.splitlines() if line.startswith("|")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in table}


def test_the_page_is_not_stale():
    assert PAGE.read_text() == manual_page(), "run tools/write_coverage.py"


def test_every_rule_and_pass_is_listed_and_described(capsys):
    text = printed(capsys)
    table = rows(text)
    for item in (*all_rules(), *all_passes()):
        assert item.name in table
        assert item.summary, f"{item.name} has no docstring"
    for rule in all_rules():
        assert rule.limits.replace("|", "\\|") in text
        assert " ".join(rule.ops) in text if rule.for_converters else set(rule.ops) <= table.keys()


def test_cells_say_where_a_rule_is_needed(capsys):
    @graphfix.rule("UnsortedSegmentProd", "SegmentSumV2", "SparseReshape", limits="a | b")
    def mine(node, *inputs):
        """Does nothing."""

    table = rows(printed(capsys))
    assert table["Op"][:6] == ["gpu@1.15", "gpu@2.4", "gpu@2.15", "gpu@2.22", "xla", "tpu"]
    assert table["SparseReshape"][:6] == ["no", "no", "yes", "yes", "no", "no"]
    assert table["SparseReshape"][6].startswith("mine (a \\| b), sparse_reshape")
    assert table["SegmentSumV2"][:2] == ["-", "-"]
    assert table["UnsortedSegmentProd"][3] == "not i64"
    assert table["mine"] == ["Does nothing."]
