"""Measures stock TensorFlow, graphfix and hand-written forms: python -m tools.benchmark"""

from __future__ import annotations

import argparse
import fnmatch
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The figures are a CPU's on any machine.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import tensorflow as tf

from . import gathers, graphs, loops, measures, optimizers, per_example, tables
from .plot import in_a_file
from .scenario import GRAPHFIX, GRAPHFIX_XLA, STOCK, STOCK_XLA

# Each has other subjects, and so a table of its own.
_GROUPS = [
    {**loops.SCENARIOS, **gathers.SCENARIOS},
    per_example.SCENARIOS,
    {**graphs.SCENARIOS, **optimizers.SCENARIOS},
]
SCENARIOS = {name: build for group in _GROUPS for name, build in group.items()}


def in_fresh_process(function: Callable[..., Any], name: str, *args: Any) -> Any:
    """Forked from this one, which has imported TensorFlow and never starts it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_on_scenario, function, name, *args).result()


def _on_scenario(function: Callable[..., Any], name: str, *args: Any) -> Any:
    return function(SCENARIOS[name], *args)


def first_calls(name: str) -> measures.Figures:
    subjects = (STOCK, GRAPHFIX, STOCK_XLA, GRAPHFIX_XLA)
    return {"usual": {s: in_fresh_process(measures.first_call, name, s) for s in subjects}}


# Each has its title, its decimals, and what takes it for a scenario.
MEASURES: dict[str, tuple[str, int, Callable[[str], measures.Figures]]] = {
    "time": ("Step time on the CPU, ms", 1, lambda n: in_fresh_process(measures.step_time, n)),
    "memory": ("Peak memory, MiB", 0, lambda n: in_fresh_process(measures.peak_memory, n)),
    "copies": (
        "Host-device copies in a step, on the emulated GPU",
        0,
        lambda n: in_fresh_process(measures.device_copies, n),
    ),
    "xla-time": (
        "Warm step under XLA, ms",
        1,
        lambda n: in_fresh_process(measures.xla_step_time, n),
    ),
    "xla": (
        f"XLA compilations in {measures.STREAM_LENGTH} growing batches",
        0,
        lambda n: in_fresh_process(measures.compilations, n),
    ),
    "first-call": ("First call on the CPU, ms", 0, first_calls),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="scenarios, such as 'sgd_*'")
    parser.add_argument("--only", choices=MEASURES, action="append", help="take just this measure")
    parser.add_argument("--plot", metavar="FILE.svg", help="draw the step times; needs matplotlib")
    options = parser.parse_args()
    chosen = [s for s in SCENARIOS if any(fnmatch.fnmatch(s, p) for p in options.patterns)]
    if not chosen:
        parser.error(f"no scenario matches; there are {', '.join(SCENARIOS)}")
    tf.get_logger().setLevel("ERROR")  # It takes the subjects for one function that retraces.
    warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")  # Stock's, as expected.
    for key in options.only or MEASURES:
        title, decimals, measure = MEASURES[key]
        figures = {name: measure(name) for name in chosen}
        print(f"\n## {title}")
        for group in _GROUPS:
            own = {name: figures[name] for name in group if figures.get(name)}
            print(*tables.table(own, decimals) if own else (), sep="\n", flush=True)
        if key == "time":
            print(*tables.summary(figures), sep="\n", flush=True)
        if key == "time" and options.plot:
            in_a_file(figures, options.plot)


if __name__ == "__main__":
    main()
