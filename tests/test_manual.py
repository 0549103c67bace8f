"""The examples and the code in the docs run, and the docs' links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import graphfix

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def output_of(example):
    command = [sys.executable, ROOT / "examples" / example]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_ragged_map_crashes_in_stock_and_then_runs(gpu):
    output = output_of("ragged_map.py")
    assert re.search(r"stock crashes: No unary variant unary_op function", output)
    assert "trains: loss 259.0, 58.2, 14.6" in output


def test_the_timed_steps_agree_with_stock():
    assert len(re.findall(r"ms in stock, \d+ ms with graphfix", output_of("speed.py"))) == 2


def test_the_sparse_graph_becomes_legal_and_keeps_its_result():
    output = output_of("sparse_graph.py")
    assert "before: 2 nodes" in output
    assert "after: 0 nodes" in output
    before, after = re.findall(r"result: (.*)", output)
    assert before == after


def test_the_scaled_embedding_loses_its_dense_gradient():
    assert "rewritten by sparse_rows" in output_of("scaled_embedding.py")


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # AutoGraph reads the source of what it converts.
    script.write_text(code_of(page))
    assert runpy.run_path(str(script))["graphfix"] is graphfix


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in graphfix.__all__ if f"`{name}" not in page]
