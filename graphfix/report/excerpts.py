"""The lines of source code around a finding, for the page."""

from __future__ import annotations

import linecache
import os
import sys
from pathlib import Path
from typing import Any

from graphfix.report.findings import printable
from graphfix.report.grouping import shortened

_CONTEXT = 3  # Lines on each side.
_LONGEST_LINE = 200


def excerpt(source: str) -> dict[str, Any] | None:
    """For a "file:line". None if the file is not here, or is not the user's to show."""
    file, _, digits = source.rpartition(":")
    lines = linecache.getlines(file) if digits.isdecimal() and _may_show(file) else []
    if not lines or not 0 < int(digits) <= len(lines):
        return None
    first = max(int(digits) - _CONTEXT, 1)
    shown = lines[first - 1 : int(digits) + _CONTEXT]
    return {
        "name": printable(shortened(source)),
        "first": first,
        "marked": int(digits),
        "lines": [printable(line.expandtabs().rstrip()[:_LONGEST_LINE]) for line in shown],
    }


def _may_show(file: str) -> bool:
    """A stored model can name any path, so only code that Python has read or could import is."""
    if file in linecache.cache:
        return True
    if "\0" in file or not os.path.isfile(file):
        return False
    path = Path(file).resolve()
    roots = (Path(folder).resolve() for folder in ("", *sys.path))
    return path.suffix == ".py" and any(map(path.is_relative_to, roots))
