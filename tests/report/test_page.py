import os
import shutil
import sys

import pytest
import tensorflow as tf
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

import graphfix
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.report import Report
from graphfix.report.sketches import Box, Change, Sketch, Where
from tests.support.graphs import target_without

ROWS = tf.RaggedTensorSpec([None, None], tf.float32)
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!--$data"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = ("chromium", "chromium-browser", "google-chrome")
    binary, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not binary or not driver:
        pytest.skip("needs Chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync disable-dev-shm-usage window-size=1280,900""".split()
    flags.append(f"user-data-dir={tmp_path_factory.mktemp('profile')}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium does not start as root otherwise.
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(report):
        report.write_html(tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())
        return Page(browser)

    yield open_page
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def mixed(rows):
    padded = tf.tanh(rows.to_tensor())
    return tf.nn.softplus(padded) * 2


@pytest.fixture(scope="module")
def report():
    return graphfix.check(mixed, inputs=ROWS, target=target_without("Softplus"))


@pytest.mark.parametrize("graphviz_loads", [True, False])
def test_a_finding_is_drawn_before_and_after_by_device(opened, report, graphviz_loads, monkeypatch):
    if not graphviz_loads:
        monkeypatch.setitem(sys.modules, "pygraphviz", None)
    page = opened(report)
    assert page.find("h1").text == str(report).splitlines()[0]
    assert page.find("#message").text.startswith("Softplus has no")
    assert page.texts("#after .subject.host .op") == ["Softplus"]

    page.find("#search").send_keys("raggedtensortotensor")
    assert page.texts("#before .subject.host .op") == ["RaggedTensorToTensor"]
    assert "Tanh" in page.texts("#before .device .op") and "Tanh" in page.texts("#after .op")
    assert len(page.texts("#after .subject.device")) > 3 and not page.texts("#after .subject.host")
    fills = {
        page.find(f"#before .{c} rect").value_of_css_property("fill") for c in ("host", "device")
    }
    assert len(fills) == 2

    script = (
        "return [...document.querySelectorAll('#after rect')].map(e => e.getBoundingClientRect())"
    )
    boxes = page.browser.execute_script(script)
    for index, a in enumerate(boxes):
        for b in boxes[:index]:
            assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
    assert len(page.texts("#after .edge")) >= len(boxes) - 1


def test_the_source_stands_beside_a_finding_and_index_work_is_folded(opened, report):
    page = opened(report)
    page.find("#search").send_keys("raggedtensortotensor")
    (marked,) = page.texts("#excerpts mark")
    assert "padded = tf.tanh(rows.to_tensor())" in marked
    assert "def mixed(rows):" in page.find("#excerpts pre").text
    drawn = page.texts("#after .subject .op")
    assert any(op.endswith("index ops") for op in drawn) and "Shape" not in drawn


def test_the_list_follows_the_keys_and_the_filters(opened, report):
    page = opened(report)
    first = page.find("#message").text
    page.find(".entry").send_keys(Keys.ARROW_DOWN)
    assert page.find("#message").text != first
    for button in page.browser.find_elements("css selector", "#severities button"):
        button.click()
    assert not page.texts(".entry") and page.find("#empty").text == "No finding matches."


def test_names_are_text(opened):
    finding = Finding(MARKUP, Severity.CRASH, Action.LEFT, *[MARKUP] * 6, (MARKUP,), MARKUP)
    sketch = Sketch((Box(MARKUP, MARKUP, Where.NOWHERE, True),), (), False)
    page = opened(Report(MARKUP, [finding], [MARKUP], changes={finding: Change(sketch, sketch)}))
    for selector in ("h1", "h3", "#message", "#code", "option", "#notes li", "#before title"):
        assert MARKUP in page.texts(selector)[0]
    assert not page.texts("img") and page.browser.title == "graphfix report"


def test_reports_without_findings_or_pictures(opened, report):
    assert opened(Report("gpu")).find("#empty").text == "There are no findings."
    page = opened(Report.from_json(report.to_json()))
    assert page.find("#message").text and not page.find("#sketches").is_displayed()


def test_10000_nodes_make_a_small_document_in_which_each_finding_can_be_found(opened):
    graph_def, previous = tf.compat.v1.GraphDef(), "x"
    graph_def.node.add(name="x", op="Placeholder").attr["dtype"].type = tf.float32.as_datatype_enum
    for index in range(10_000):
        op = "Tanh" if index % 10 else "Softplus"
        node = graph_def.node.add(name=f"layer_{index // 10}/n{index}", op=op, input=[previous])
        node.attr["T"].type, previous = tf.float32.as_datatype_enum, node.name
    report = graphfix.check(graph_def, target=target_without("Softplus"))
    assert len(report.problems) == 1000

    page = opened(report)
    assert len(page.texts(".entry")) == 200 and len(page.texts("body *")) < 1500
    page.find("#more").click()
    assert len(page.texts(".entry")) == 400
    page.find("#search").send_keys("n9990")
    assert page.texts("#before .subject .name") == ["layer_999/n9990"]
    assert "layer_998/n9989" in page.texts("#before .name")


def test_under_xla_the_colours_say_what_is_compiled():
    def step(text, x):
        return tf.tanh(x * tf.strings.to_number(text))

    specs = tf.TensorSpec([4], tf.string), tf.TensorSpec([4])
    report = graphfix.check(step, inputs=specs, target="xla")
    drawn = {(b.op, b.where) for change in report.changes.values() for b in change.after.boxes}
    assert ("StringToNumber", Where.HOST) in drawn
    assert any("Call" in op and where == Where.DEVICE for op, where in drawn)


def test_only_an_earlier_page_is_replaced(report, tmp_path):
    path = tmp_path / "report.html"
    Report("gpu").write_html(path)
    report.write_html(path)
    assert "Softplus" in path.read_text(encoding="utf-8")
    path.write_text("a model")
    for destination in (path, tmp_path, tmp_path / "missing" / "report.html"):
        with pytest.raises(graphfix.InputError, match=r"not a page|no folder"):
            report.write_html(destination)
    assert path.read_text() == "a model" and os.listdir(tmp_path) == ["report.html"]
