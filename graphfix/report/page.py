"""A report as one HTML file that loads nothing. Its script draws one finding at a time."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from string import Template
from typing import Any

from graphfix.errors import InputError
from graphfix.report import wording
from graphfix.report.drawing import BOX_HEIGHT, BOX_WIDTH, lay_out
from graphfix.report.excerpts import excerpt
from graphfix.report.findings import Finding, Findings, printable
from graphfix.report.grouping import Entry, by_place, entries
from graphfix.report.notebook import COLOURS
from graphfix.report.sketches import Box, Edge, Sketch

_HERE = Path(__file__).parent
_LEGENDS = {
    "xla": {"device": "compiled by XLA", "host": "outside XLA"},
    "tpu": {"device": "on the TPU", "host": "on the host"},
    "cpu": {"host": "on the host"},
    **{name: {"device": "converts", "host": "does not convert"} for name in ("tflite", "onnx")},
}
_GPU_LEGEND = {"device": "on the GPU", "host": "on the host"}
_GENERATOR = b'<meta name="generator" content="graphfix">'


def check_destination(path: Path) -> None:
    """An earlier page may be replaced. Anything else, such as the model itself, may not."""
    try:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if os.path.lexists(path) and not _is_replaceable(path):
            raise InputError(f"{path} exists, and is not a page that graphfix wrote")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_page(report: Findings, destination: str | os.PathLike[str]) -> None:
    path = Path(destination)
    if not os.path.basename(destination):
        raise InputError(f"{destination} names a folder, and a page is a file")
    check_destination(path)
    content = page(report)
    try:
        with tempfile.TemporaryDirectory(prefix=".graphfix-", dir=path.parent) as scratch:
            staged = Path(scratch, "page")
            staged.write_bytes(content.encode())
            if path.exists():
                shutil.copymode(path, staged)
            staged.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def page(report: Findings) -> str:
    html, style, script = (
        (_HERE / f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    # Without a "<" nothing in the data can end its element.
    data = json.dumps(_Content(report).data(), separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return Template(html).substitute(policy=policy, style=style, script=script, data=data)


def _is_replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or _GENERATOR in start


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class _Content:
    """Boxes and layouts are stored once: a model repeats its layers, and neighbourhoods overlap."""

    def __init__(self, report: Findings) -> None:
        self._report = report
        self._boxes: dict[Box, int] = {}
        self._shapes: dict[tuple[int, tuple[Edge, ...]], int] = {}

    def data(self) -> dict[str, Any]:
        report = self._report
        places = [
            {"name": printable(place), "entries": [self._entry(entry) for entry in own]}
            for place, own in by_place(entries(report.findings)).items()
        ]
        return {
            "headline": printable(wording.headline(report)),
            "severities": [
                {"name": severity.value, "count": count, "colour": COLOURS[severity]}
                for severity, count in wording.severity_counts(report).items()
            ],
            "measured": [printable(line) for line in wording.measured(report)],
            "notes": [printable(note) for note in report.notes],
            "legend": {**_LEGENDS.get(report.target, _GPU_LEGEND), "nowhere": "crashes"},
            "places": places,
            "boxSize": [BOX_WIDTH, BOX_HEIGHT],
            "boxes": [
                [printable(box.op), printable(box.name), box.where.value, box.is_subject]
                for box in self._boxes
            ],
            "layouts": [lay_out(*shape) for shape in self._shapes],
        }

    def _entry(self, entry: Entry) -> dict[str, Any]:
        first = entry.first
        sources = first.source, first.library_source
        return {
            "severity": first.severity.value,
            "code": printable(first.code),
            "op": printable(first.op),
            "message": printable(first.message),
            "outcome": [printable(line) for line in wording.outcome(self._report, first)],
            "setting": [printable(line) for line in wording.setting(entry)],
            "share": None if entry.share is None else wording.percent(entry.share),
            "excerpts": list(filter(None, map(excerpt, filter(None, sources)))),
            "count": entry.node_count,
            "nodes": [self._node(finding) for finding in entry.findings],
        }

    def _node(self, finding: Finding) -> dict[str, Any]:
        change = self._report.changes.get(finding)
        sketches = [self._sketch(sketch) for sketch in change or ()]
        name = f"{wording.node_name(finding)} ({finding.op})"
        others = [printable(other) for other in finding.others]
        return {"name": printable(name), "others": others, "sketches": sketches}

    def _sketch(self, sketch: Sketch) -> dict[str, Any]:
        shape = len(sketch.boxes), sketch.edges
        return {
            "boxes": [self._boxes.setdefault(box, len(self._boxes)) for box in sketch.boxes],
            "layout": self._shapes.setdefault(shape, len(self._shapes)),
            "crowded": sketch.is_crowded,
        }
