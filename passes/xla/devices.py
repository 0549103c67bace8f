"""What a region may hold on the device where it runs.

XLA reaches only that device's variables, and for a GPU it lacks a few of the CPU's kernels.
"""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from graphfix.ext import Context, Node, Value
from graphfix.ext.analysis import (
    called_graphs,
    callers,
    captured_device,
    live_nodes,
    reachable_graphs,
)
from graphfix.ext.building import current_device
from graphfix.ext.ir import ARG, LOOPS
from graphfix.ext.sizes import variable_spec
from graphfix.ext.targets import Obstacle, live_device_type


class Devices:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Where a file is loaded, each variable is placed anew.
        self._is_live = live_device_type(context.module) is not None
        present = tf.config.list_logical_devices() if self._is_live else []
        self._has_gpu = not self._is_live or any(d.device_type == "GPU" for d in present)
        self._is_one = len(present) == 1
        self._default = _spec("/job:localhost/replica:0/task:0").replace(
            device_type="GPU" if self._has_gpu else "CPU", device_index=0
        )
        if self._is_live:
            self._default = self._resolved(current_device())

    def obstacle(self, node: Node, device: str) -> Obstacle | None:
        """Why a region that asks for `device`, or for none, cannot hold the node."""
        if self._is_one:
            return None
        here = self._resolved(device)
        handles = [value for value in node.inputs if value.dtype == tf.resource]
        if not all(self._is_reachable(handle, here) for handle in handles):
            reason = f"{node.op} uses a variable that may be on another device than the region"
            return Obstacle("other-device", reason, numeric=False)
        if here.device_type != "GPU" or not self._has_gpu:
            return None
        inner = (n for graph in reachable_graphs(called_graphs(node)) for n in live_nodes(graph))
        return next(filter(None, map(self._context.target.obstacle_on_gpu, (node, *inner))), None)

    def _resolved(self, device: str) -> tf.DeviceSpec:
        spec = _spec(device)
        if spec.device_type is not None and spec.device_index is None:
            spec = spec.replace(device_index=0)
        # Soft placement gives the CPU what asks for a GPU that is not there.
        if spec.device_type == "GPU" and not self._has_gpu:
            spec = spec.replace(device_type="CPU", device_index=0)
        return self._default.make_merged_spec(spec)

    def _is_reachable(self, handle: Value, here: tf.DeviceSpec) -> bool:
        if self._is_live:
            homes = _homes(handle)
            return all(home is not None and self._resolved(home) == here for home in homes)
        held = variable_spec(handle)
        # TensorFlow keeps an int32 variable on the host. A file may state where the others were.
        stated = ["/device:CPU:0"] if held is not None and held.dtype == tf.int32 else []
        stated += [home for home in _homes(handle) if home] or self._devices_like(held)
        return all(self._resolved(home) == here for home in stated or [""])

    def _devices_like(self, held: tf.TensorSpec | None) -> list[str]:
        """A saved function does not say which variables it is given, only of what kind they are."""
        handles = (node for node in self._context.module.main.nodes if node.op == "VarHandleOp")
        return [node.device for node in handles if variable_spec(node.output) == held]


def _spec(device: str) -> tf.DeviceSpec:
    return tf.DeviceSpec.from_string(device)


def _homes(handle: Value) -> Iterator[str | None]:
    """The devices of the variables that the handle may stand for. None for one that is unknown."""
    while handle.node.op in LOOPS | {"Identity", "IdentityN"}:
        handle = handle.node.inputs[handle.index]
    node, graph = handle.node, handle.node.graph
    if node.op != ARG:
        yield node.device if node.op == "VarHandleOp" else None
        return
    calls = graph.module.analysis(callers).get(graph, [])
    if not calls:
        yield captured_device(node)
    for call in calls:
        first = len(call.inputs) - len(graph.args)
        yield from _homes(call.inputs[first + graph.args.index(node)]) if first >= 0 else [None]
