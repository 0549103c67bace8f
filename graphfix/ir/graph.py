"""Values, nodes, graphs and modules. Each refers to the next and back, so they share a file.

Edits go through `Graph`, and each costs the node's degree.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import tensorflow as tf

from graphfix import _tf_private
from graphfix.ir import ops
from graphfix.ir.journal import Journal

# A function's signature is modelled as nodes, so that every use of a value is a node's input.
ARG, RESULT, EFFECT = "_Arg", "_Retval", "_ControlRetval"

_REQUIRED: Any = object()
# Marked stateful, but nothing can tell whether they ran.
PURE_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_V1_CONTROL_FLOW = frozenset({"Switch", "RefSwitch", "_SwitchN", "Enter", "RefEnter"})

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Value:
    """One output of a node."""

    node: Node
    index: int = 0

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    @property
    def dtype(self) -> tf.DType:
        """None where the op is unknown."""
        dtypes = self.node.output_dtypes
        return dtypes[self.index] if self.index < len(dtypes) else None

    @property
    def uses(self) -> list[tuple[Node, int]]:
        """Each (consumer, input position) that reads this value."""
        return [(user, slot) for user, slot in self.node.uses if user.inputs[slot] == self]

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(user for user, _ in self.uses))

    def __repr__(self) -> str:
        return f"<{self.node.op} {self.name}>"


class Node:
    __slots__ = (
        "_callees",
        "_last_outputs",
        "_outputs",
        "_proto",
        "arg_def",
        "constant",
        "control_users",
        "controls",
        "graph",
        "inputs",
        "name",
        "op",
        "origin",
        "rewired",
        "serial",
        "shapes",
        "uses",
    )

    def __init__(self, graph: Graph, name: str, proto: ops.NodeDef, serial: int) -> None:
        self.graph = graph
        self.name = name
        self._proto: ops.NodeDef = None
        self.proto = proto
        self.serial = serial
        self.inputs: tuple[Value, ...] = ()
        self.controls: tuple[Node, ...] = ()
        # Dicts serve as ordered sets: the same input has to give the same bytes.
        self.uses: dict[tuple[Node, int], None] = {}
        self.control_users: dict[Node, None] = {}
        self.rewired = True  # False while `proto.input` is still true.
        self.origin: Node | None = None  # The user's node that a rewrite made this one for.
        self.arg_def: Any = None  # The ArgDef of an argument or a result.
        self.shapes: list[tf.TensorShape] | None = None  # Cached by `analysis.shapes`.
        self.constant: Any = None  # The value of an argument that captures a constant.
        self._last_outputs: ops.Outputs | None = None

    @property
    def proto(self) -> ops.NodeDef:
        """Holds op, device and attributes. It may be shared, so edits replace it with a copy."""
        return self._proto

    @proto.setter
    def proto(self, proto: ops.NodeDef) -> None:
        if proto is self._proto:
            return
        self._proto = proto
        self.op: str = sys.intern(proto.op)
        self._outputs: ops.Outputs | None = None
        self._callees: list[str] | None = None

    @property
    def device(self) -> str:
        device: str = self.proto.device
        return device

    @property
    def alive(self) -> bool:
        """False once the node has been removed from its graph."""
        return self.graph.holds(self)

    @property
    def op_def(self) -> Any | None:
        """The op's definition, or None if this TensorFlow does not know the op."""
        callee = self.graph.module.functions.get(self.op)
        return callee.signature if callee else ops.registered_op(self.op)

    @property
    def has_effect(self) -> bool:
        """Whether anyone could tell that the node ran, other than by its outputs."""
        return self.stateful and self.op not in PURE_READS

    @property
    def stateful(self) -> bool:
        """An unknown op counts as stateful."""
        if self.op in (ARG, RESULT, EFFECT):
            return False
        definition = self.op_def
        return definition is None or bool(definition.is_stateful)

    def has_attr(self, name: str) -> bool:
        return ops.find_attr(self.proto, name) is not None

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """The attribute as a Python value. A stripped attribute reads as the op's default."""
        attr = ops.find_attr(self.proto, name)
        if attr is not None:
            return ops.decode_attr(attr)
        if default is _REQUIRED:
            raise KeyError(f"{self.op} has no attribute {name!r}")
        return default

    @property
    def callees(self) -> list[str]:
        """The names of the functions that the node refers to."""
        if self._callees is None:
            self._callees = [reference.name for reference in ops.function_references(self.proto)]
        if self.op in self.graph.module.functions:
            return [self.op, *self._callees]
        return self._callees

    def callee(self, attr: str) -> Graph:
        return self.graph.module.functions[self.attr(attr)]

    @property
    def output_labels(self) -> list[str]:
        """Each output as a FunctionDef spells it: "argument:position"."""
        return self._described_outputs()[0]

    @property
    def output_dtypes(self) -> list[tf.DType]:
        return (self._outputs or self._described_outputs())[1]

    @property
    def outputs(self) -> list[Value]:
        return [Value(self, index) for index in range(len(self.output_dtypes))]

    @property
    def output(self) -> Value:
        """The first output."""
        return Value(self, 0)

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(user for user, _ in self.uses))

    @property
    def predecessors(self) -> list[Node]:
        return [*[value.node for value in self.inputs], *self.controls]

    def describe_outputs(self, labels: list[str], dtypes: list[tf.DType]) -> None:
        """For an op whose definition does not tell. The lists may be shared, so none is edited."""
        self._outputs = self._last_outputs = labels, dtypes

    def _described_outputs(self) -> ops.Outputs:
        if self._outputs is None:
            callee = self.graph.module.functions.get(self.op)
            if self.op == ARG:
                self._outputs = ["output:0"], [ops.as_dtype(self.arg_def.type)]
            elif callee is not None:
                self._outputs = ops.outputs_of(callee.signature, self.proto)
            elif self.op not in (RESULT, EFFECT):
                self._outputs = ops.registered_outputs(self.proto)
            # An unknown op keeps the labels that the parser met.
            self._outputs = self._last_outputs = self._outputs or self._last_outputs or ([], [])
        return self._outputs

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


class Graph:
    def __init__(self, module: Module, name: str = "", source: Any = None) -> None:
        self.module = module
        self.name = name  # Empty for the body of a GraphDef.
        self.source = source  # The proto that this graph was read from. Never changed.
        self.signature = _tf_private.OpDef(name=name)
        self.attrs: Mapping[str, ops.AttrValue] = {}
        self.args: tuple[Node, ...] = ()
        self.results: tuple[Node, ...] = ()
        self.effects: tuple[Node, ...] = ()  # Control outputs: each waits for one node.
        self.changed = source is None
        self.keeps_names = False  # Whether something outside may refer to any node by name.
        self.protected: set[str] = set()  # Names that something outside does refer to.
        self.has_v1_control_flow = False
        self.traced: Any = None  # The live tf.Graph, which knows shapes and source lines.
        self._nodes: dict[str, Node] = {}
        self._taken: dict[str, int] = {}
        self._removed: set[str] = set()
        self._serials = itertools.count()

    @property
    def is_compiled(self) -> bool:
        """Whether XLA compiles the function, as under `jit_compile=True`."""
        return _tf_private.asks_for_xla(self.attrs)

    @property
    def is_function(self) -> bool:
        return bool(self.name)

    @property
    def nodes(self) -> list[Node]:
        """A snapshot in order of creation, without arguments, results and effects."""
        body = [node for node in self._nodes.values() if node.op != ARG or not self.is_function]
        return sorted(body, key=attrgetter("serial"))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def get(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def holds(self, node: Node) -> bool:
        if node.op in (RESULT, EFFECT) and self.is_function:
            return node in self.results or node in self.effects
        return self._nodes.get(node.name) is node

    def has_lost(self, name: str) -> bool:
        """Whether a node of this name was removed."""
        return name in self._removed and name not in self._nodes

    def must_keep(self, node: Node) -> bool:
        """Whether the node's name has to survive, because it may be fetched or fed."""
        return node.name in self.protected or (self.keeps_names and node.origin is None)

    def unique_name(self, name: str) -> str:
        """Names are not reused: a new node would inherit the shapes of the traced op."""
        candidate = name
        while candidate in self._nodes or candidate in self._taken or candidate in self._removed:
            self._taken[name] = self._taken.get(name, 0) + 1
            candidate = f"{name}_{self._taken[name]}"
        return candidate

    # Adding

    def add(
        self,
        op: str,
        name: str,
        inputs: Sequence[Value] = (),
        controls: Iterable[Node] = (),
        attrs: Mapping[str, Any] | None = None,
        device: str = "",
    ) -> Node:
        """Adds a node under a free name like `name`."""
        encoded = {key: ops.encode_attr(value) for key, value in (attrs or {}).items()}
        proto = ops.NodeDef(op=op, device=device, attr=encoded)
        return self.add_proto(proto, name, inputs, controls)

    def add_proto(
        self,
        proto: ops.NodeDef,
        name: str,
        inputs: Sequence[Value] = (),
        controls: Iterable[Node] = (),
    ) -> Node:
        node = self.declare(self.unique_name(name), proto)
        self._record(lambda: self._nodes.pop(node.name))
        self.set_inputs(node, inputs, controls)
        return node

    def declare(self, name: str, proto: ops.NodeDef) -> Node:
        """Enters an unconnected node under exactly this name, outside the journal."""
        node = self._nodes[name] = Node(self, name, proto, next(self._serials))
        self.has_v1_control_flow |= node.op in _V1_CONTROL_FLOW
        return node

    def add_arg(self, name: str, dtype: tf.DType, shape: Any = None) -> Value:
        """Appends an argument. Use `set_signature` to move or drop one."""
        node = self.add(ARG, _argument_name(name))
        node.arg_def = _tf_private.OpDef.ArgDef(name=node.name, type=dtype.as_datatype_enum)
        node.shapes = [tf.TensorShape(shape)]
        self._assign(self, "args", (*self.args, node))
        return node.output

    def add_result(self, value: Value, name: str = "output") -> Node:
        """Appends a result."""
        name = self.unique_name(_argument_name(name))
        self._taken.setdefault(name, 0)
        node = self.boundary(RESULT, name)
        node.arg_def = _tf_private.OpDef.ArgDef(name=name, type=value.dtype.as_datatype_enum)
        self.set_inputs(node, [value], ())
        self._assign(self, "results", (*self.results, node))
        return node

    def add_effect(self, node: Node) -> None:
        """Makes the function wait for `node`, whether or not a result depends on it."""
        name = self.unique_name(f"{node.name}/done")
        self._taken.setdefault(name, 0)
        effect = self.boundary(EFFECT, name)
        self.set_inputs(effect, (), [node])
        self._assign(self, "effects", (*self.effects, effect))

    def boundary(self, op: str, name: str) -> Node:
        """An unconnected result or effect. Their names are apart from those of nodes."""
        if op == RESULT:
            self._taken.setdefault(name, 0)
        return Node(self, name, ops.NodeDef(op=op), next(self._serials))

    # Changing

    def set_signature(self, args: Sequence[Node], results: Sequence[Node]) -> None:
        """Reorders arguments and results. Those left out are removed, and must be unused."""
        for result in self.results:
            if result not in results:
                self.set_inputs(result, (), ())
        for arg in self.args:
            if arg not in args:
                self.remove(arg)
        self._assign(self, "args", tuple(args))
        self._assign(self, "results", tuple(results))

    def set_inputs(
        self, node: Node, inputs: Sequence[Value], controls: Iterable[Node] | None = None
    ) -> None:
        """Rewires a node. Its control inputs stay unless `controls` is given."""
        previous = node.inputs, node.controls
        kept = node.controls if controls is None else tuple(dict.fromkeys(controls))
        connect(node, tuple(inputs), kept)
        self._record(lambda: connect(node, *previous))
        self._assign(node, "rewired", True)

    def set_input(self, node: Node, slot: int, value: Value) -> None:
        self.set_inputs(node, (*node.inputs[:slot], value, *node.inputs[slot + 1 :]))

    def add_controls(self, node: Node, controls: Iterable[Node]) -> None:
        self.set_inputs(node, node.inputs, (*node.controls, *controls))

    def update(
        self,
        node: Node,
        *,
        op: str | None = None,
        device: str | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Changes a node in place. An attribute given as None is removed."""
        proto = ops.NodeDef()
        proto.CopyFrom(node.proto)
        proto.op = node.op if op is None else op
        proto.device = node.device if device is None else device
        for name, value in (attrs or {}).items():
            if value is not None:
                proto.attr[name].CopyFrom(ops.encode_attr(value))
            elif name in proto.attr:
                del proto.attr[name]
        dtypes = node.output_dtypes
        self._assign(node, "proto", proto)
        if node.output_dtypes != dtypes:
            # What was known about the old outputs would be wrong for the new ones.
            proto.attr.pop("_output_shapes", None)
            proto.ClearField("experimental_type")
            self._assign(node, "shapes", [tf.TensorShape(None)] * len(node.output_dtypes))
            for user in node.users:
                self._assign(user, "rewired", True)

    def set_proto(self, node: Node, proto: ops.NodeDef) -> None:
        """Makes the node another op, whose outputs mean what the old ones did."""
        self._assign(node, "proto", proto)
        for other in (node, *node.users):
            self._assign(other, "rewired", True)

    def set_shapes(self, node: Node, shapes: Sequence[Any]) -> None:
        """Corrects what is known of the shapes of a node's outputs."""
        known = [tf.TensorShape(shape) for shape in shapes]
        if "_output_shapes" in node.proto.attr:
            self.update(node, attrs={"_output_shapes": known})
        self._assign(node, "shapes", known)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of the function itself, or removes it if `value` is None."""
        attrs = {key: attr for key, attr in self.attrs.items() if key != name}
        if value is not None:
            attrs[name] = ops.encode_attr(value)
        self._assign(self, "attrs", attrs)

    def redirect(self, old: Value, new: Value, spare: Iterable[Node] = ()) -> None:
        """Makes every consumer of `old` read `new`, except those in `spare`."""
        spared = {new.node, *spare}
        for user in old.users:
            if user not in spared:
                self.set_inputs(user, [new if value == old else value for value in user.inputs])

    # Removing

    def remove(self, node: Node) -> None:
        """Removes a node whose values nobody reads. What ran after it keeps its place in line."""
        if node.uses:
            raise ValueError(f"{node.name} is still read by {node.users[0].name}")
        for user in list(node.control_users):
            others = [control for control in user.controls if control is not node]
            self.set_inputs(user, user.inputs, [*others, *node.controls])
        self.set_inputs(node, (), ())
        del self._nodes[node.name]
        self._removed.add(node.name)
        self._record(lambda: self._nodes.__setitem__(node.name, node))

    def remove_all(self, nodes: Sequence[Node]) -> None:
        """Removes nodes that only read and await each other."""
        for node in nodes:
            self.set_inputs(node, (), ())
        for node in nodes:
            self.remove(node)

    def prune(self, candidates: Iterable[Node]) -> None:
        """Removes those of `candidates` that nothing needs, and then the inputs that they leave."""
        pending = list(candidates)
        while pending:
            node = pending.pop()
            if node.alive and self._is_unneeded(node):
                pending += node.predecessors
                self.remove(node)

    def _is_unneeded(self, node: Node) -> bool:
        if node.uses or node.op in (ARG, RESULT, EFFECT, "Placeholder") or self.must_keep(node):
            return False
        if node.op in PURE_READS:
            # Waiting for a read is waiting for its inputs too, which matters only in v1 frames.
            return not (self.has_v1_control_flow and node.control_users)
        return not node.stateful and not node.control_users

    def _assign(self, owner: object, field: str, value: object) -> None:
        self._mark_changed()
        self.module.journal.assign(owner, field, value)

    def _record(self, undo: Any) -> None:
        self._mark_changed()
        self.module.journal.record(undo)

    def _mark_changed(self) -> None:
        if not self.changed:
            self.module.journal.assign(self, "changed", True)

    def __repr__(self) -> str:
        return f"<Graph {self.name or '(top level)'}>"


def connect(node: Node, inputs: tuple[Value, ...], controls: tuple[Node, ...]) -> None:
    """Sets a node's edges on both of their ends, outside the journal."""
    for slot, value in enumerate(node.inputs):
        del value.node.uses[node, slot]
    for control in node.controls:
        control.control_users.pop(node, None)
    node.inputs, node.controls = inputs, controls
    for slot, value in enumerate(inputs):
        value.node.uses[node, slot] = None
    for control in controls:
        control.control_users[node] = None


def _argument_name(name: str) -> str:
    """TensorFlow takes only [a-z][a-z0-9_]* in a signature."""
    plain = "".join(c if c.isascii() and c.isalnum() else "_" for c in name.lower())
    return plain if plain[:1].isalpha() else f"arg_{plain}"


class Module:
    """A graph together with its function library."""

    def __init__(self) -> None:
        self.journal = Journal()
        self.main = Graph(self)  # The body of a GraphDef, or the function that was traced.
        self.functions: dict[str, Graph] = {}
        # Functions that something outside calls by name. Their signatures must not change.
        self.entry_points: list[str] = []
        self.composite_entry_points: set[str] = set()  # Saved as taking ragged or sparse tensors.
        self.unusable_gradients: set[str] = set()  # Saved custom ones that raise once loaded.
        self.producer: int | None = None  # The GraphDef version, if the graph came from one.
        self.debug_info: Any = None  # A GraphDebugInfo: the source lines of a stored graph.
        self._analyses: dict[Any, tuple[int, Any]] = {}

    @property
    def changed(self) -> bool:
        return self.main.changed or any(graph.changed for graph in self.functions.values())

    def add_function(self, graph: Graph) -> None:
        self.functions[graph.name] = graph
        self.journal.record(lambda: self.functions.pop(graph.name))

    def remove_function(self, graph: Graph) -> None:
        del self.functions[graph.name]
        self.journal.record(lambda: self.functions.__setitem__(graph.name, graph))

    def analysis(self, analyse: Callable[[Module], Result]) -> Result:
        """`analyse(self)`, computed again only after an edit."""
        revision, cached = self._analyses.get(analyse, (-1, None))
        if revision != self.journal.revision:
            cached = analyse(self)
            self._analyses[analyse] = self.journal.revision, cached
        result: Result = cached
        return result
