"""How long each op of a step takes, from TensorFlow's profiler."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from graphfix import _tf_private
from graphfix.ir import ops
from graphfix.ir.functions import CALLS, CASES, CONDS, LOOPS

_MOST_STEPS, _SECONDS = 5, 0.5
_EVERY_OP = 3  # Lower levels leave the cheap ops out, and a loop's time is made of those.
_CONTAINERS = CALLS | CASES | CONDS | LOOPS  # The ops in them have events of their own.


class Op(NamedTuple):
    name: str  # As the runtime calls the node, after it has inlined calls and loops.
    kind: str


def op_times(step: Callable[[], Any]) -> Counter[Op]:
    """In picoseconds, summed over a few warm steps and over all threads and devices."""
    step()
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=_EVERY_OP)
    times = Counter[Op]()
    with tempfile.TemporaryDirectory(prefix="graphfix-") as folder:
        tf.profiler.experimental.start(folder, options)
        try:
            start = time.perf_counter()
            for _ in range(_MOST_STEPS):
                step()
                if time.perf_counter() - start > _SECONDS:
                    break
        finally:
            tf.profiler.experimental.stop()
        for path in Path(folder).rglob("*.xplane.pb"):
            for plane in _tf_private.read_profile(path.read_bytes()).planes:
                for label, duration in _events(plane):
                    name, _, kind = label.partition("#")[0].rpartition(":")
                    is_op = kind.startswith("_") or ops.registered_op(kind) is not None
                    if name and is_op and kind not in _CONTAINERS:
                        times[Op(name, kind)] += duration
    return times


def _events(plane: Any) -> Iterator[tuple[str, int]]:
    """The host's events are named "node:Op". A GPU kernel's has that name as a statistic."""
    stats = {key: stat.name for key, stat in plane.stat_metadata.items()}
    labels = {key: event.name for key, event in plane.event_metadata.items()}
    is_device = plane.name.startswith("/device:")
    for event in (event for line in plane.lines for event in line.events):
        label = labels.get(event.metadata_id, "")
        for stat in event.stats if is_device else ():
            if stats.get(stat.metadata_id) == "tf_op":
                label = stat.str_value or stats.get(stat.ref_value, "")
        yield label, event.duration_ps
