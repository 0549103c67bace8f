"""Writes a converter's op list: python -m tools.converters tflite|onnx [OP ...]

With names of ops, it tries only those and keeps the rest of the file.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tools.converters import runtimes
from tools.converters.samples import SAMPLES, Given, Sample

FOLDER = Path(__file__).parents[2] / "graphfix/targets/converters"
# Inputs that a kernel may get wrong though it takes ordinary ones.
EDGES: dict[str, dict[str, Any]] = {"extreme": {"extreme": True}, "empty": {"n": 0}}


def trial(converter: str, sample: Sample, given: Given, edges: bool) -> Iterator[Any]:
    """Yields the node's types, and then whether each kind of input gives TensorFlow's result."""
    inputs = sample.inputs(given)
    specs = [_spec(sample, given, np.asarray(value)) for value in inputs]
    function = runtimes.named(partial(sample.call, given), specs)
    graph = function.get_concrete_function().graph
    function(*inputs)
    op = next(op for op in graph.get_operations() if op.type == sample.op)
    yield {a.name: op.get_attr(a.name).name for a in op.op_def.attr if a.type == "type"}
    run = runtimes.CONVERTERS[converter](function)
    yield _agrees(run, function, inputs)
    for changes in EDGES.values() if edges else ():
        try:
            edge = sample.inputs(dataclasses.replace(given, **changes))
            function(*edge)
        except (tf.errors.OpError, ValueError, TypeError):
            yield True  # TensorFlow does not take it either.
        else:
            yield _agrees(run, function, edge)


def _spec(sample: Sample, given: Given, value: np.ndarray) -> tf.TensorSpec:
    shape: list[int | None] = [None] * value.ndim
    if sample.fixed:
        shape[1:] = value.shape[1:]
    elif value.dtype == given.index and value.ndim and value.shape[-1] != given.n:
        # Shapes, paddings and coordinates have as many items as a tensor has axes.
        is_data = value.shape[0] == given.n and value.shape[-1] != 1
        shape = shape if is_data else [None if n == given.n else n for n in value.shape]
    return tf.TensorSpec(shape, value.dtype)


def _agrees(run: runtimes.Runner, function: Any, inputs: Any) -> bool:
    wanted = [tensor.numpy() for tensor in tf.nest.flatten(function(*inputs))]
    try:
        got = run(inputs)
    except Exception:
        return False
    return len(got) == len(wanted) and all(map(_same, got, wanted))


def _same(got: np.ndarray, want: np.ndarray) -> bool:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.dtype.kind != "f":
        return bool(np.array_equal(got, want))
    bound = 1e-10 if want.dtype == np.float64 else 1e-4
    return bool(np.allclose(got, want, rtol=bound, atol=bound / 10, equal_nan=True))


class Worker:
    """Runs trials in a child process, since a converter or its runtime may abort."""

    def __init__(self, converter: str) -> None:
        self._converter = converter
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, other = context.Pipe()
        self._process = context.Process(target=self._serve, args=(other,), daemon=True)
        self._process.start()
        other.close()

    def _serve(self, pipe: Any) -> None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        while True:
            op, form, given, edges = pipe.recv()
            sample = SAMPLES[op].forms[form] if form else SAMPLES[op]
            try:
                for answer in trial(self._converter, sample, given, edges):
                    pipe.send(answer)
            except Exception:
                pass
            pipe.send(None)

    def ask(self, op: str, given: Given, form: str = "", edges: bool = False) -> list[Any]:
        """What `trial` yields, up to where it fails."""
        self._pipe.send((op, form, given, edges))
        answers = []
        try:
            while self._pipe.poll(30):
                if (answer := self._pipe.recv()) is None:
                    return answers
                answers.append(answer)
        except (EOFError, OSError):
            pass
        self._process.kill()
        self._start()
        return answers


def _faults(edges: list[bool]) -> set[str]:
    return {name for name, right in zip(EDGES, edges, strict=False) if not right}


def describe(ask: Callable[..., list[Any]], sample: Sample) -> dict[str, Any]:
    """The op's entry: its kernels with their types and faults, its highest rank, its bad forms."""
    kernels: list[dict[str, Any]] = []
    working, bad_forms = [], set()
    for dtype in sample.types:
        allow: dict[str, set[str]] = {}
        faults: set[str] = set()
        for index in sample.indices:
            given = Given(dtype, index, sample.ranks[0])
            types, works, *edges = [*ask(given, edges=True), False, False, False, False]
            if works:
                working.append(given)
                faults |= _faults(edges)
                for name, value in types.items():
                    allow.setdefault(name, set()).add(value)
        if not working or working[-1].dtype != dtype:
            continue
        for form in sample.forms:
            _, works, *edges = [*ask(working[-1], form=form, edges=True), *[False] * 4]
            if works:
                faults |= _faults(edges)
            else:
                bad_forms.add(form)
        kernel = {"allow": {name: sorted(allow[name]) for name in allow}, "faults": sorted(faults)}
        if kernel not in kernels:
            kernels.append(kernel)
    entry: dict[str, Any] = {"kernels": kernels}
    if not working:
        return entry

    def works_as(rank: int) -> bool:
        return ask(dataclasses.replace(working[0], rank=rank))[1:2] == [True]

    higher = sorted(rank for rank in sample.ranks if rank >= sample.ranks[0])
    if len(higher) > 1 and not works_as(higher[-1]):
        entry["max_rank"] = next((r for r in higher[-2:0:-1] if works_as(r)), higher[0])
    if bad_forms:
        entry["bad_forms"] = sorted(bad_forms)
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", choices=list(runtimes.CONVERTERS))
    parser.add_argument("ops", nargs="*")
    options = parser.parse_args()
    path = FOLDER / f"{options.converter}.json"
    entries = json.loads(path.read_text())["ops"] if options.ops else {}
    listed = runtimes.listed_ops(options.converter)
    worker = Worker(options.converter)
    for op in options.ops or SAMPLES:
        entries[op] = describe(partial(worker.ask, op), SAMPLES[op])
        print(op, json.dumps(entries[op]), flush=True)
    head = {
        "version": 1,
        "made_with": runtimes.versions(options.converter),
        "untried": [op for op in listed if op not in entries and hasattr(tf.raw_ops, op)],
    }
    fields = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
    lines = ",\n".join(f"{json.dumps(op)}: {json.dumps(entries[op])}" for op in sorted(entries))
    path.write_text("{\n" + ",\n".join([*fields, f'"ops": {{\n{lines}\n}}']) + "\n}\n")


if __name__ == "__main__":
    main()
