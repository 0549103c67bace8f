"""Answers "can this node run here?". No rule knows the answer."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from graphfix.analysis.reachability import on_host
from graphfix.analysis.shapes import shape_of
from graphfix.ir import ops
from graphfix.ir.graph import Node
from graphfix.targets.profile import Kernel, LiveProfile, Profile
from graphfix.targets.quirks import CUDA, Quirk, Quirks

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Obstacle:
    """Why a node cannot run on a target."""

    code: str
    reason: str
    crashes: bool = False  # Otherwise TensorFlow's soft placement moves the node to the host.
    numeric: bool = True  # False for strings, tables and input pipelines, at home on the host.


class Fallback(enum.Enum):
    """How a node that the target cannot run gets to the host."""

    NONE = enum.auto()  # The target is the host.
    PINNING = enum.auto()  # By its device.
    AROUND_REGIONS = enum.auto()  # By staying out of the compiled functions.
    HOST_BLOCKS = enum.auto()  # By a mark, in the middle of a compiled cluster.
    REFUSAL = enum.auto()  # It does not: the model fails to convert.


class Target:
    """The host: it runs every op that it knows."""

    fallback = Fallback.NONE
    is_installed = True  # Otherwise it stands for another TensorFlow than the running one.

    def __init__(self, name: str, kind: str, notes: Iterable[str] = ()) -> None:
        self.name = name
        self.kind = kind  # Such as "gpu" or "xla". Passes ask the properties below instead.
        self.notes = tuple(notes)  # What the user should know about how the target was chosen.
        self.quirks: Quirks = CUDA if kind == "gpu" else {}
        self.deterministic = False  # The graph will run under `enable_op_determinism()`.
        self.gaps_run_on_host = False  # What lies between its compiled regions runs on a CPU.

    @property
    def is_host(self) -> bool:
        return self.fallback is Fallback.NONE

    @property
    def compiles(self) -> bool:
        """Whether it compiles for each shape, so that no size should depend on the data."""
        return self.fallback in (Fallback.AROUND_REGIONS, Fallback.HOST_BLOCKS)

    @property
    def converts(self) -> bool:
        """Whether a converter takes the graph to another runtime, which has no host to help it."""
        return self.fallback is Fallback.REFUSAL

    def has(self, op: str, quirk: Quirk) -> bool:
        """Whether the kernel of `op` differs from the CPU's in this way."""
        return op in self.quirks.get(quirk, ())

    def detours_to_host(self, op: str) -> bool:
        """Whether the kernel of `op` would copy all that it writes to the host and back."""
        return self.deterministic and self.has(op, Quirk.DETERMINISTIC_ON_HOST)

    def obstacle(self, node: Node) -> Obstacle | None:
        if node.op_def is None:
            reason = f"this TensorFlow does not know the op {node.op}"
            return Obstacle("unknown-op", reason, numeric=False)
        if node.op in node.graph.module.functions:
            return None
        return self.kernel_obstacle(node.proto)

    def kernel_obstacle(self, proto: ops.NodeDef) -> Obstacle | None:
        return None

    def obstacle_on_gpu(self, node: Node) -> Obstacle | None:
        """For a target that spans devices: why only a GPU cannot run the node."""
        return None

    def leaves_to_host(self, node: Node) -> bool:
        """Whether the graph itself puts the node on the host, whatever the device could run."""
        return self.is_host or (self.fallback is Fallback.PINNING and on_host(node))

    def runs(self, op: str, **attrs: Any) -> bool:
        """Whether the target runs `op` with these attributes: `runs("Prod", T=tf.int64)`."""
        encoded = {name: ops.encode_attr(value) for name, value in attrs.items()}
        known = ops.registered_op(op) is not None
        return known and self.kernel_obstacle(ops.NodeDef(op=op, attr=encoded)) is None

    def attr_edits(self, node: Node) -> dict[str, ops.AttrValue | None]:
        """Attributes to set, or with None to remove, so that the target's runtime loads the node.

        They all have their default value, so the node computes what it did.
        """
        return {}

    def older_runtime(self, producer: int) -> tuple[Target, str] | None:
        """For a graph of an older TensorFlow: the target that stands for it, and its version."""
        return None


class KernelTarget(Target):
    """A device that runs what its kernel registry lists."""

    fallback = Fallback.PINNING

    def __init__(self, name: str, kind: str, profile: Profile, notes: Iterable[str] = ()) -> None:
        super().__init__(name, kind, notes)
        self.profile = profile
        self.is_installed = isinstance(profile, LiveProfile)
        self._kernel = _by_kind(self._find_kernel)
        self._obstacle = _by_kind(self._find_obstacle)
        self._edits = _by_kind(self._find_edits)

    def kernel(self, proto: ops.NodeDef) -> Kernel | None:
        """The kernel that TensorFlow would pick for the node."""
        return self._kernel(proto)

    def obstacle(self, node: Node) -> Obstacle | None:
        found = super().obstacle(node)
        if found is None and self.has(node.op, Quirk.REFUSES_WEIGHTS) and _weighs_a_vector(node):
            reason = f"the {self.name} kernel of {node.op} raises for a vector with weights"
            return Obstacle("kernel-raises", reason, crashes=True)
        return found

    def kernel_obstacle(self, proto: ops.NodeDef) -> Obstacle | None:
        return self._obstacle(proto)

    def attr_edits(self, node: Node) -> dict[str, ops.AttrValue | None]:
        return dict(self._edits(node.proto))

    def _find_kernel(self, proto: ops.NodeDef) -> Kernel | None:
        kernels = self.profile.kernels(proto.op)
        names = {name for kernel in kernels for name in kernel.constraints}
        values = {name: _attr_values(proto, name) for name in names}
        return next((kernel for kernel in kernels if _fits(kernel, values)), None)

    def _find_obstacle(self, proto: ops.NodeDef) -> Obstacle | None:
        known_attrs = self.profile.attrs(proto.op)
        if known_attrs is None:
            return Obstacle("missing-op", f"{self.name} has no op {proto.op}", crashes=True)
        defaults = ops.default_attrs(proto.op)
        for name in sorted(defaults.keys() - known_attrs.keys()):
            if name in proto.attr and proto.attr[name] != defaults[name]:
                reason = f"{proto.op} has no attribute {name} on {self.name}"
                return Obstacle("missing-op", reason, crashes=True)
        kernel = self.kernel(proto)
        if kernel is None:
            kernels = self.profile.kernels(proto.op)
            reason = f"{proto.op} has no {self.name} kernel{_for_types(kernels, proto)}"
            return Obstacle("no-kernel", reason, self.compiles, is_numeric(proto))
        if _computes_on_host(kernel, proto):
            reason = f"the {self.name} kernel of {proto.op} keeps all its data in host memory"
            return Obstacle("host-kernel", reason, numeric=is_numeric(proto))
        if self.deterministic and self.has(proto.op, Quirk.REFUSES_DETERMINISM):
            reason = f"the {self.name} kernel of {proto.op} raises under op determinism"
            return Obstacle("kernel-raises", reason, crashes=True)
        return None

    def _find_edits(self, proto: ops.NodeDef) -> dict[str, ops.AttrValue | None]:
        has_default = self.profile.attrs(proto.op)
        if has_default is None:
            return {}
        edits: dict[str, ops.AttrValue | None] = {}
        for name, default in ops.default_attrs(proto.op).items():
            if name not in proto.attr:
                edits.update({} if has_default.get(name, True) else {name: default})
            elif name not in has_default and proto.attr[name] == default:
                edits[name] = None
        return edits


def _weighs_a_vector(bincount: Node) -> bool:
    """Weights of unknown size count, though they may turn out to be empty."""
    values, _, weights = map(shape_of, bincount.inputs)
    is_matrix = bincount.op == "DenseBincount" and values.rank == 2
    return not is_matrix and weights.num_elements() != 0


def _by_kind(find: Callable[[ops.NodeDef], _Answer]) -> Callable[[ops.NodeDef], _Answer]:
    """`find`, asked once for each op and set of attributes. A graph has few of those."""
    answers: dict[Hashable, _Answer] = {}

    def cached(proto: ops.NodeDef) -> _Answer:
        kind = ops.kind_of(proto)
        if kind not in answers:
            answers[kind] = find(proto)
        return answers[kind]

    return cached


def _attr_values(proto: ops.NodeDef, name: str) -> list[Any]:
    attr = ops.find_attr(proto, name)
    value = [] if attr is None else ops.decode_attr(attr)
    return [getattr(v, "name", v) for v in (value if isinstance(value, list) else [value])]


def _fits(kernel: Kernel, values: dict[str, list[Any]]) -> bool:
    return all(
        value in allowed for name, allowed in kernel.constraints.items() for value in values[name]
    )


def _for_types(kernels: Iterable[Kernel], proto: ops.NodeDef) -> str:
    names = sorted({name for kernel in kernels for name in kernel.constraints})
    types = [f"{name}={value}" for name in names for value in _attr_values(proto, name)]
    return f" for {', '.join(types)}" if types else ""


def _tensors(proto: ops.NodeDef, side: str) -> list[tuple[str, tf.DType]]:
    return ops.expand_args(getattr(ops.registered_op(proto.op), side), proto) or []


def tensor_dtypes(proto: ops.NodeDef) -> list[tf.DType]:
    """The dtypes of the node's inputs and outputs."""
    return [dtype for side in ("input_arg", "output_arg") for _, dtype in _tensors(proto, side)]


def is_numeric(proto: ops.NodeDef) -> bool:
    """Whether the op computes on numbers, rather than handling text, tables, queues or files."""
    dtypes = tensor_dtypes(proto)
    held = ops.find_attr(proto, "dtype") or ops.find_attr(proto, "element_dtype")
    if held is not None and held.type:
        dtypes.append(ops.as_dtype(held.type))
    if tf.string in dtypes or not dtypes or any(word in proto.op for word in _HOST_FAMILIES):
        return False
    return tf.resource not in dtypes or proto.op.startswith("Resource")


_HOST_FAMILIES = ("Dataset", "Iterator", "Queue", "Table", "Summary", "PyFunc", "Debug")


def _computes_on_host(kernel: Kernel, proto: ops.NodeDef) -> bool:
    """Sizes and indices in host memory are normal on a GPU. Decoding a variant there is not."""
    if not kernel.host_args or any(word in proto.op for word in _HOST_FAMILIES):
        return False
    inputs, outputs = _tensors(proto, "input_arg"), _tensors(proto, "output_arg")
    tensors = inputs + outputs
    if not inputs or not outputs:
        return False
    in_host_memory = all(label.partition(":")[0] in kernel.host_args for label, _ in tensors)
    return in_host_memory and any(dtype == tf.variant for _, dtype in tensors)
