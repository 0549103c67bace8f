"""Writes docs/coverage.md anew from the rule registry. Run it after adding or changing a rule."""

from pathlib import Path

from graphfix.engine.coverage import manual_page

if __name__ == "__main__":
    (Path(__file__).resolve().parents[1] / "docs" / "coverage.md").write_text(manual_page())
