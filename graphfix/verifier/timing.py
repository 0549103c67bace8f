"""Times two programs in turn, so that a change in the machine's load meets both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from graphfix.emulator.device import emulate_gpu
from graphfix.runners.programs import Inputs, Program
from graphfix.verifier.verification import Timing

EMULATED_TIMES = "times on the emulated GPU say nothing about a real one"
_WARM_UP, _MIN_PAIRS, _MAX_PAIRS, _SECONDS = 2, 6, 100, 1.0


def time_both(original: Program, rewritten: Program, inputs: Inputs, name: str | None) -> Timing:
    with original.warm(inputs) as before, rewritten.warm(inputs) as after:
        for call in (before, after) * _WARM_UP:
            call()
        pairs: list[list[float]] = []
        while len(pairs) < _MIN_PAIRS or (len(pairs) < _MAX_PAIRS and _total(pairs) < _SECONDS):
            step = -1 if len(pairs) % 2 else 1  # Each goes first half the time.
            pairs.append([_seconds(call) for call in (before, after)[::step]][::step])
        copies = {}
        if is_emulating():
            counts = _counted(before), _counted(after)
            names = ("copies_to_device", "copies_to_host")
            copies = {key: (counts[0][key], counts[1][key]) for key in names}
    medians = statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)
    speedup = statistics.median(first / second for first, second in pairs)
    return Timing(medians, speedup, signature=name, **copies)


def is_emulating() -> bool:
    return emulate_gpu.cache_info().currsize > 0


def _total(pairs: list[list[float]]) -> float:
    return sum(map(sum, pairs))


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _counted(call: Callable[[], Any]) -> dict[str, int]:
    start = emulate_gpu().counters()
    call()
    return {name: count - start[name] for name, count in emulate_gpu().counters().items()}
