"""What tuning and profiling measured, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    form: str  # "stock", "rewrite", "xla" or "chains".
    options: dict[str, str | bool] | None  # They select it without tuning. None for stock.
    jit_compile: bool  # The setting of the tf.function that goes with them.
    calls: int
    seconds: float | None  # Of a warm call on a batch of the usual size.
    dropped: str | None = None  # Why it could not take part.


@dataclass(frozen=True)
class Tuning:
    trials: tuple[Trial, ...] = ()
    winner: str | None = None  # None until it has settled.
    refused: str | None = None  # Why nothing is tuned.


@dataclass(frozen=True)
class Profile:
    """One step on the user's inputs. Each finding has its own share."""

    device: str  # What it ran on: "CPU", "GPU" or "emulated GPU".
    before: float | None  # Seconds. None if stock fails there.
    after: float
    elsewhere: dict[str, float]  # The ops that take most time outside all findings, with shares.
