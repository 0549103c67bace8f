"""What goes to stderr while a command works: progress, and none of TensorFlow's start-up noise."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from graphfix.engine import progress
from graphfix.errors import SetupError
from graphfix.report.findings import printable

_STDERR = 2


def import_tensorflow() -> None:
    """Its C++ writes to the descriptor before it reads any log level. A failure is still shown."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with spinner("loading TensorFlow"), tempfile.TemporaryFile() as noise:
        sys.stderr.flush()
        stderr = os.dup(_STDERR)
        os.dup2(noise.fileno(), _STDERR)
        try:
            importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
        except Exception as error:
            noise.seek(0)
            os.write(stderr, noise.read())
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot import TensorFlow: {cause}") from error
        finally:
            sys.stderr.flush()
            os.dup2(stderr, _STDERR)
            os.close(stderr)


@contextmanager
def spinner(first_step: str, bar: bool = False) -> Iterator[None]:
    """Shows the current step and the time so far, on a terminal only, and then erases them."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    # A descriptor of its own stays on the terminal while stderr is redirected.
    descriptor = os.dup(sys.stderr.fileno())
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), TimeElapsedColumn(), *[BarColumn()] * bar, text
    with (
        open(descriptor, "w", encoding=sys.stderr.encoding, errors="replace") as terminal,
        Progress(
            *columns,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display,
    ):
        task = display.add_task(first_step, total=None)

        def show(step: str, done: float | None) -> None:
            total = None if done is None else 1
            display.update(task, description=printable(step), completed=done, total=total)

        with progress.sent_to(show):
            yield
