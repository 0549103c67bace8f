"""Functions, saved signatures and GraphDefs behind one way to run them."""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf_private
from graphfix.analysis.effects import CACHE
from graphfix.analysis.reachability import device_graphs
from graphfix.frontends.failures import FAILURES as FAILURES
from graphfix.frontends.failures import cause_of as cause_of
from graphfix.frontends.tracing.concrete import transformed
from graphfix.ir.functions import CASES, CONDS
from graphfix.ir.graph import Module
from graphfix.runners.rounding import nudge_size
from graphfix.runners.state import restoring, variables_of

_COMPILES = "_XlaMustCompile"
_OTHER_EFFECTS = re.compile(
    r"LookupTable(Insert|Remove|Import).*|IteratorGetNext.*|Queue(En|De)queue.*|WriteFile"
)


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    jitter: int = 0  # If not 0, it seeds a nudge of the weights from which gradients start.

    def labelled(self) -> dict[str, Any]:
        return {**labelled("input", self.args or {}), **labelled("input", self.kwargs)}


@dataclass(frozen=True)
class Outcome:
    """What one run gave, by label."""

    outputs: dict[str, Any]
    before: dict[str, Any]  # The variables.
    after: dict[str, Any]
    structure: str = ""  # How the outputs are nested.


class Program(abc.ABC):
    """No method leaves a variable changed."""

    host: bool  # Whether it is kept to the CPU.

    @abc.abstractmethod
    def signature(self) -> Inputs | None:
        """The inputs as specs, if the program states them."""

    @abc.abstractmethod
    def run(self, inputs: Inputs) -> Outcome: ...

    @abc.abstractmethod
    def gradients(self, inputs: Inputs) -> dict[str, Any]:
        """Those of a fixed weighted sum of the outputs, for float inputs and variables."""

    @abc.abstractmethod
    def warm(self, inputs: Inputs) -> Any:
        """A context manager for repeated runs. It gives a function that makes one."""

    @abc.abstractmethod
    def on_host(self) -> Program:
        """The same program on the CPU, without XLA."""

    @contextmanager
    def nudged(self, inputs: Inputs, nudge: Callable[[Any], Any]) -> Iterator[Inputs]:
        """Gives the inputs after `nudge`. Where it can, it also nudges the variables meanwhile."""
        nest = inputs.args, inputs.kwargs
        yield Inputs(*tf.nest.map_structure(nudge, nest, expand_composites=True))

    def other_effects(self, inputs: Inputs) -> list[str]:
        """The ops that change something beyond the run that is not a variable."""
        return []

    def composites(self) -> list[tuple[Any, list[str]]]:
        """Ragged and sparse specs that the signature shows only as these named parts."""
        return []

    def stand_beside(self, original: Program, inputs: Inputs) -> None:  # noqa: B027
        """Labels the variables as `original` labels their counterparts."""


@dataclass
class FunctionProgram(Program):
    function: Any  # A tf.function or a ConcreteFunction.
    owner: Any = None  # A loaded model, whose variables live only as long as it does.
    debug_info: Any = None  # That model's.
    host: bool = False
    labels: dict[int, str] = field(default_factory=dict)  # By the id of a variable's handle.

    def concrete(self, inputs: Inputs) -> Any:
        if isinstance(self.function, _tf_private.ConcreteFunction):
            return self.function
        return self.function.get_concrete_function(*inputs.args, **inputs.kwargs)

    def signature(self) -> Inputs | None:
        is_concrete = isinstance(self.function, _tf_private.ConcreteFunction)
        if not is_concrete and self.function.input_signature is not None:
            return Inputs(tuple(self.function.input_signature))
        stated = self.function.structured_input_signature if is_concrete else None
        return None if stated is None else Inputs(tuple(stated[0]), dict(stated[1]))

    def composites(self) -> list[tuple[Any, list[str]]]:
        """A saved signature flattens its inputs, and calls a function that remembers them."""
        stated = self.signature()
        if self.owner is None or stated is None:
            return []
        graph = self.function.graph
        names = {
            t.ref(): name for t, name in zip(graph.inputs, sorted(stated.kwargs), strict=False)
        }
        found = []
        for call in (op for op in graph.get_operations() if "PartitionedCall" in op.type):
            callee = _tf_private.library_of(graph)[call.get_attr("f").name]
            passed = iter(call.inputs)
            for spec in tf.nest.flatten(callee.graph.structured_input_signature):
                if isinstance(spec, tf.TypeSpec):
                    parts = tf.nest.flatten(spec, expand_composites=True)
                    keys = [names.get(t.ref(), "") for _, t in zip(parts, passed, strict=False)]
                    if len(keys) == len(parts) > 1 and all(keys):
                        found.append((spec, keys))
        return found

    def variables(self, inputs: Inputs) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for variable in variables_of(self.concrete(inputs), inputs.labelled().values()):
            label = self.labels.get(id(variable.handle))
            label = label or f"variable {variable.name.removesuffix(':0')}"
            while found.setdefault(label, variable).handle is not variable.handle:
                label += "'"
        return found

    @contextmanager
    def nudged(self, inputs: Inputs, nudge: Callable[[Any], Any]) -> Iterator[Inputs]:
        variables = self.variables(inputs).values()
        with restoring(variables), super().nudged(inputs, nudge) as changed:
            for variable in variables:
                variable.assign(nudge(variable.read_value()), read_value=False)
            yield changed

    def other_effects(self, inputs: Inputs) -> list[str]:
        ops = {node.op for node in _nodes(self.concrete(inputs)) if CACHE not in node.attr}
        return sorted(filter(_OTHER_EFFECTS.fullmatch, ops))

    def stand_beside(self, original: Program, inputs: Inputs) -> None:
        """A variable that both use is its own counterpart. The others pair up in order."""
        if isinstance(original, FunctionProgram):
            theirs = {id(v.handle): label for label, v in original.variables(inputs).items()}
            ours = [id(v.handle) for v in self.variables(inputs).values()]
            spare = [label for key, label in theirs.items() if key not in ours]
            own = [key for key in ours if key not in theirs]
            self.labels = theirs | (
                dict(zip(own, spare, strict=True)) if len(own) == len(spare) else {}
            )

    def run(self, inputs: Inputs) -> Outcome:
        variables = self.variables(inputs)

        def values() -> dict[str, Any]:
            return {label: v.read_value().numpy() for label, v in variables.items()}

        before = values()
        with self._session(inputs) as call:
            result = call()
            return Outcome(labelled("output", result), before, values(), _structure(result))

    def gradients(self, inputs: Inputs) -> dict[str, Any]:
        given = {label: values_of(value) for label, value in inputs.labelled().items()}
        sources = {label: value for label, value in given.items() if is_float(value)}
        for label, variable in self.variables(inputs).items():
            if variable.trainable and is_float(variable):
                sources[label] = variable
        if not sources:
            return {}
        with self._session(inputs) as call:

            def differentiate() -> Any:
                with tf.GradientTape() as tape:
                    tape.watch(list(sources.values()))
                    loss = weighted_sum(call(), inputs.jitter)
                return {} if loss is None else tape.gradient(loss, sources)

            if _aborts_an_eager_tape(self.concrete(inputs)):
                found = tf.function(differentiate, autograph=False).get_concrete_function()()
            else:
                found = differentiate()
        return {f"gradient for {label}": gradient for label, gradient in found.items()}

    @contextmanager
    def warm(self, inputs: Inputs) -> Iterator[Callable[[], Any]]:
        with self._session(inputs, restarts=False) as call:
            yield lambda: (call(), tf.test.experimental.sync_devices())

    def on_host(self) -> Program:
        return dataclasses.replace(self, host=True)

    @contextmanager
    def _session(self, inputs: Inputs, restarts: bool = True) -> Iterator[Callable[[], Any]]:
        concrete = self.concrete(inputs)
        if restarts and any("seed" in n.attr and n.attr["seed"].i for n in _nodes(concrete)):
            _tf_private.restart_seeded_ops()
        function = transformed(concrete, stop_compiling) if self.host else self.function
        given = with_defaults(concrete, inputs) if self.host else inputs
        with (
            restoring(self.variables(inputs).values()),
            _running_graphs(),
            tf.device("/CPU:0") if self.host else nullcontext(),
        ):
            yield lambda: function(*given.args, **given.kwargs)


@contextmanager
def _running_graphs() -> Iterator[None]:
    """Under `run_functions_eagerly` a rewritten function would run the original's Python."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(False)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def with_defaults(concrete: Any, inputs: Inputs) -> Inputs:
    """A ConcreteFunction does not fill in the Python defaults that it was traced with."""
    try:
        args, kwargs = concrete.structured_input_signature
        traced = concrete.function_type.bind(*args, **kwargs).arguments
        bound = concrete.function_type.bind_partial(*inputs.args, **inputs.kwargs)
    except TypeError:
        return inputs  # The call itself will say what is wrong, if anything is.
    for name, value in traced.items():
        if not any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(value)):
            bound.arguments.setdefault(name, value)
    return Inputs(bound.args, bound.kwargs)


def _aborts_an_eager_tape(concrete: Any) -> bool:
    """It makes zeros for all that a branch keeps, and on ragged variants that kills the process."""
    ops = {node.op for node in _nodes(concrete)}
    return "RaggedTensorToVariant" in ops and not ops.isdisjoint(CONDS | CASES)


def _nodes(concrete: Any) -> Iterator[Any]:
    library = _tf_private.library_of(concrete.graph).values()
    for body in (concrete.function_def, *(function.cached_definition for function in library)):
        yield from body.node_def


def _structure(nest: Any) -> str:
    """As in "(_, [_, _])". A mapping of any class is written as a dict."""
    if isinstance(nest, Mapping):
        return f"{{{', '.join(sorted(f'{k!r}: {_structure(v)}' for k, v in nest.items()))}}}"
    if isinstance(nest, (list, tuple)):
        items = ", ".join(map(_structure, nest))
        return f"[{items}]" if isinstance(nest, list) else f"({items})"
    return "_"


def stop_compiling(module: Module, among: Sequence[Any] | None = None) -> None:
    """Makes the functions that XLA would compile, or those `among` them, run op by op."""
    graphs = device_graphs(module)
    freed = {graph.name for graph in (graphs if among is None else among)}
    for graph in graphs:
        if graph.name in freed and _tf_private.asks_for_xla(graph.attrs):
            graph.set_attr(_COMPILES, None)
        for node in graph.nodes:
            if _tf_private.asks_for_xla(node.proto.attr) and freed.issuperset(node.callees):
                graph.update(node, attrs={_COMPILES: None})


def labelled(kind: str, nest: Any) -> dict[str, Any]:
    """The leaves of a nest, under labels such as "output" and "output 0/loss"."""
    pairs = tf.__internal__.nest.yield_flat_paths(nest), tf.nest.flatten(nest)
    return {
        f"{kind} {'/'.join(map(str, path))}".rstrip(): leaf
        for path, leaf in zip(*pairs, strict=True)
    }


def values_of(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    return value.values if isinstance(value, tf.SparseTensor) else value


def is_float(value: Any) -> bool:
    dense = isinstance(value, (tf.Tensor, tf.Variable))
    return dense and bool(value.dtype.is_floating or value.dtype.is_complex)


def weighted_sum(outputs: Any, jitter: int) -> tf.Tensor | None:
    """Weighs each float differently, so that a misplaced one changes the gradient."""
    leaves = [
        tf.convert_to_tensor(leaf) if isinstance(leaf, tf.IndexedSlices) else leaf
        for leaf in tf.nest.flatten(outputs)
    ]
    terms = []
    for index, tensor in enumerate(filter(is_float, tf.nest.flatten(leaves, True))):
        if tensor.dtype.is_complex:
            tensor = tf.math.real(tensor) + 2 * tf.math.imag(tensor)
        flat = tf.cast(tf.reshape(tensor, [-1]), tf.float64)
        positions = tf.cast(tf.range(tf.size(flat)), tf.float64)
        weights = tf.cos(positions + np.float64(index))
        if jitter:  # The gradient of a linear function does not wobble with its inputs.
            size = nudge_size(tensor.dtype.name)
            weights *= 1 + size * tf.sin(jitter * tf.square(positions + 1))
        terms.append(tf.reduce_sum(flat * weights))
    return tf.add_n(terms) if terms else None
