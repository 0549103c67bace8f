"""What tuning measured and chose, as plain data."""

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
