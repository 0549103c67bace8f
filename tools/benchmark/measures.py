"""The measurements. Each needs a process in which TensorFlow has not started yet."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix

from .memory import peak_mib, return_freed_buffers
from .peer import Peer
from .scenario import GRAPHFIX_XLA, STOCK, STOCK_XLA, TENSOR_ARRAY, Inputs, Scenario

# By batch, then by subject. A subject that fails has None.
Figures = dict[str, dict[str, float | None]]
Build = Callable[[], Scenario]

STREAM_LENGTH = 20
_FAILS = object()
_ROUNDS, _SECONDS_PER_TURN = 5, 0.05


def step_time(build: Build) -> Figures:
    """Milliseconds. The subjects take turns, so that drift in the machine's speed meets all."""
    return {name: _in_turns(functions, inputs) for name, inputs, functions in _warmed_up(build())}


def xla_step_time(build: Build) -> Figures:
    """Milliseconds on the usual batch, with graphfix under `jit_compile=True`."""
    scenario = build()
    inputs = scenario.usual_batch()
    functions = {s: scenario.function(s) for s in (STOCK, STOCK_XLA, GRAPHFIX_XLA)}
    results = {subject: _result(function, inputs) for subject, function in functions.items()}
    if scenario.is_stateless:
        _require_equal(results[GRAPHFIX_XLA], results[STOCK], GRAPHFIX_XLA)
    running = {subject: f for subject, f in functions.items() if results[subject] is not _FAILS}
    return {"usual": dict.fromkeys(functions) | _in_turns(running, inputs)}


def _result(function: Any, inputs: Inputs) -> Any:
    try:
        return function(*inputs)
    except tf.errors.OpError:
        return _FAILS


def _in_turns(functions: dict[str, Any], inputs: Inputs) -> dict[str, float | None]:
    times: dict[str, list[float]] = {subject: [] for subject in functions}
    for _ in range(_ROUNDS):
        for subject, function in functions.items():
            end = time.perf_counter() + _SECONDS_PER_TURN
            while time.perf_counter() < end:
                times[subject].append(_seconds(function, inputs))
    return {subject: statistics.median(own) * 1e3 for subject, own in times.items()}


def peak_memory(build: Build) -> Figures:
    """MiB by which one step raises the resident memory."""
    return_freed_buffers()

    def peak(function: Any, inputs: Inputs) -> float:
        if isinstance(function, Peer):
            return function.peak_mib()
        try:  # With oneDNN, TensorFlow keeps freed buffers in a pool. Only it can tell their use.
            tf.config.experimental.reset_memory_stats("CPU:0")
        except ValueError:  # Without oneDNN there is no pool.
            return peak_mib(lambda: function(*inputs))
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        resident = peak_mib(lambda: function(*inputs))
        pooled = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
        return max(resident, pooled / (1 << 20))

    return {
        name: {subject: peak(function, inputs) for subject, function in functions.items()}
        for name, inputs, functions in _warmed_up(build(), largest_only=True)
    }


def device_copies(build: Build) -> Figures:
    """Copies between the host and the emulated GPU in one step."""
    gpu = graphfix.emulate_gpu()
    scenario = build()
    inputs = scenario.usual_batch()

    def copies(subject: str) -> float | None:
        function = scenario.function(subject)
        try:
            function(*inputs)
        except tf.errors.OpError:
            return None
        before = gpu.counters()
        function(*inputs)
        return sum(n - before[key] for key, n in gpu.counters().items() if key.startswith("copies"))

    return {"usual": {s: copies(s) for s in scenario.subjects if s not in scenario.extras}}


def compilations(build: Build) -> Figures:
    """XLA's compilations, under `jit_compile=True`, for batches that grow to twice the size."""
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={dumps} --xla_dump_hlo_as_text"
        scenario = build()
        if scenario.stream is None:
            return {}
        stream = [scenario.stream(size) for size in np.linspace(1, 2, STREAM_LENGTH)]

        def compiled() -> int:
            return len(list(Path(dumps).glob("*.before_optimizations.txt")))

        def count(subject: str) -> float | None:
            function, before = scenario.function(subject, jit_compile=True), compiled()
            try:
                for inputs in stream:
                    function(*inputs)
            except tf.errors.OpError:
                return None
            return compiled() - before

        # XLA takes many seconds over each batch of the TensorArray loop.
        return {"stream": {s: count(s) for s in scenario.subjects if s != TENSOR_ARRAY}}


def first_call(build: Build, subject: str) -> float | None:
    """Milliseconds to wrap, trace and run the step, graphfix's own imports included."""
    scenario = build()
    inputs = scenario.usual_batch()
    try:
        return _seconds(lambda *batch: scenario.function(subject)(*batch), inputs) * 1e3
    except tf.errors.OpError:
        return None


def _warmed_up(
    scenario: Scenario, largest_only: bool = False
) -> list[tuple[str, Inputs, dict[str, Any]]]:
    functions = {subject: scenario.function(subject) for subject in scenario.subjects}
    names = [name for name in scenario.batches if "10x" in name or not largest_only]
    warmed = []
    for name in names or scenario.batches:
        inputs = scenario.batches[name]()
        results = {subject: function(*inputs) for subject, function in functions.items()}
        for subject, result in results.items() if scenario.is_stateless else ():
            _require_equal(result, results[STOCK], subject)
        warmed.append((name, inputs, functions))
    return warmed


def _require_equal(result: Any, stock: Any, subject: str) -> None:
    stock = stock[0] if isinstance(result, float) else stock  # A peer gives its loss alone.
    for got, want in zip(tf.nest.flatten(result), tf.nest.flatten(stock), strict=True):
        # A float32 sum of 200,000 terms depends this much on their order.
        bound = 1e-2 * np.abs(want).max() if want.dtype.is_floating else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=f"{subject} differs")


def _seconds(function: Any, inputs: Inputs) -> float:
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start
