"""The ops and dtypes that XLA compiles. Which inputs it needs constant is placement's concern."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from graphfix import _tf_private
from graphfix.ir import ops
from graphfix.ir.graph import Module, Node
from graphfix.targets.profile import Kernel, LiveProfile
from graphfix.targets.quirks import XLA
from graphfix.targets.target import Fallback, KernelTarget, Obstacle

# Every build with XLA has the first back end. The second has its ops, for slightly fewer types.
_BACK_END, _GPU_BACK_END = "XLA_CPU_JIT", "XLA_GPU_JIT"

UNCOMPILED = "_graphfix_uncompiled"  # On work that is not worth compiling.

# The compiler turns v1 control flow into If and While, and feeds become its arguments.
_NEEDS_NO_KERNEL = frozenset(
    {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "_SwitchN", "Placeholder"}
)


class XlaTarget(KernelTarget):
    """A compiled region, in which a node without a kernel fails the whole compilation."""

    fallback = Fallback.AROUND_REGIONS

    def __init__(self, name: str = "xla") -> None:
        super().__init__(name, name, _XlaProfile(_BACK_END))
        self.quirks = XLA
        self._on_gpu = KernelTarget("xla gpu", name, _XlaProfile(_GPU_BACK_END))

    def obstacle(self, node: Node) -> Obstacle | None:
        if self.gaps_run_on_host and node.has_attr(UNCOMPILED):
            return None
        return super().obstacle(node)

    def obstacle_on_gpu(self, node: Node) -> Obstacle | None:
        # A build without CUDA lists no kernels for GPUs.
        listed = self._on_gpu.profile.kernels(node.op)
        return self._on_gpu.kernel_obstacle(node.proto) if listed else None

    def kernel_obstacle(self, proto: ops.NodeDef) -> Obstacle | None:
        if proto.op in _NEEDS_NO_KERNEL:
            # They carry what Identity carries.
            carried = ops.find_attr(proto, "T") or ops.find_attr(proto, "dtype")
            identity = ops.NodeDef(op="Identity", attr={"T": carried} if carried else {})
            if super().kernel_obstacle(identity) is None:
                return None
        return super().kernel_obstacle(proto)


def live_device_type(module: Module) -> str | None:
    """Where a trace runs by default. None for a file, which may be loaded on any machine."""
    if module.producer is not None or _tf_private.is_saving():
        return None
    if not tf.config.list_logical_devices("GPU"):
        return "CPU"
    return tf.DeviceSpec.from_string(_tf_private.current_device()).device_type or "GPU"


class _XlaProfile(LiveProfile):
    def _kernels(self, op: str) -> Sequence[Kernel]:
        if not LiveProfile(_BACK_END).kernels("NoOp"):
            _register_xla_kernels()
        return super()._kernels(op)


def _register_xla_kernels() -> None:
    """TensorFlow registers them as it first optimises a graph, even one that it does not compile.

    A session does that in any execution mode, and this one claims no GPU.
    """
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        # The first device of a process sizes the thread pools that all the others share.
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
        inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
    )
    with (
        _tf_private.stop_recording(),
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=config) as session,
    ):
        session.run(tf.no_op())
