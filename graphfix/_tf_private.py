"""Every use of TensorFlow's private API. No other module has one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from graphfix.support import require, unsupported

try:
    from tensorflow.core.framework import function_pb2, op_def_pb2
    from tensorflow.core.function import trace_type
    from tensorflow.core.function.polymorphism import function_cache
    from tensorflow.core.protobuf import fingerprint_pb2, meta_graph_pb2, saved_model_pb2
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.distribute import device_util
    from tensorflow.python.eager import context, record
    from tensorflow.python.eager.polymorphic_function import (
        atomic_function,
        concrete_function,
        function_type_utils,
        polymorphic_function,
        tracing_compilation,
    )
    from tensorflow.python.framework import (
        c_api_util,
        config,
        func_graph,
        function_def_to_graph,
        indexed_slices,
        kernels,
        op_def_registry,
        ops,
    )
    from tensorflow.python.ops import (
        control_flow_ops,
        control_flow_util,
        control_flow_util_v2,
        gen_functional_ops,
        gen_ragged_conversion_ops,
        gen_sparse_ops,
        gradients_util,
        handle_data_util,
        resource_variable_ops,
        while_v2,
    )
    from tensorflow.python.saved_model import builder_impl, pywrap_saved_model, save, save_context
    from tensorflow.python.util import tf_decorator, tf_stack
except ImportError as error:
    raise unsupported(tf.__version__, str(error)) from error

# All that this module reads, sets or overrides. It is checked at once, because setting or
# overriding what is gone would raise nothing, and leave a graph unrewritten or a gradient wrong.
NEEDED = {
    atomic_function: "AtomicFunction.graph_debug_info CallOptions",
    builder_impl: "_SavedModelBuilder.save _SavedModelBuilder._saved_model",
    c_api_util: "ScopedTFImportGraphDefOptions ScopedTFImportGraphDefResults tf_buffer",
    concrete_function: """ConcreteFunction._arg_keywords ConcreteFunction._captured_inputs
        ConcreteFunction._call_flat
        ConcreteFunction._garbage_collector ConcreteFunction._get_gradient_function
        ConcreteFunction._inference_function ConcreteFunction._num_positional_args
        ConcreteFunctionGarbageCollector.release""",
    config: "is_op_determinism_enabled",
    context: """Context._initialized Context._physical_devices context context_safe eager_mode
        executing_eagerly""",
    control_flow_ops: "XLAControlFlowContext",
    control_flow_util: "GraphOrParentsInXlaContext",
    control_flow_util_v2: "WhileBodyFuncGraph run_as_function_for_tape_gradients",
    device_util: "current",
    fingerprint_pb2: "FingerprintDef",
    func_graph: "FuncGraph._weak_variables FuncGraph.function_captures",
    function_cache: """FunctionCache.add FunctionCache.generalize FunctionCache.lookup
        FunctionContext.scope_type""",
    function_def_to_graph: "function_def_to_graph",
    function_pb2: "FunctionDef",
    function_type_utils: "derive_from_graph FunctionSpec._jit_compile",
    gen_functional_ops: "fake_param",
    gen_ragged_conversion_ops: "ragged_tensor_from_variant",
    gen_sparse_ops: "deserialize_sparse",
    gradients_util: "POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER PossibleTapeGradientTypes",
    handle_data_util: "create_handle_data get_resource_handle_data",
    indexed_slices: "warnings",
    kernels: "get_registered_kernels_for_op",
    meta_graph_pb2: "AssetFileDef",
    op_def_pb2: "OpDef",
    op_def_registry: "get",
    ops: """Graph._add_control_dependencies Graph._add_function_recursive Graph._collections
        Graph._attr_scope Graph._attr_scope_map Graph._colocation_stack
        Graph._control_dependencies_stack Graph._device_function_stack
        Graph._create_op_internal Graph._functions Graph._set_control_flow_context
        Operation._clear_attr Operation._gradient_function Operation._set_attr
        Operation._set_shape_list_attr Graph._c_graph Graph.new_operations Operation._from_c_op
        _gradient_registry uid""",
    polymorphic_function: """Function._attributes Function._autograph Function._call
        Function._clone Function._default_values Function._descriptor_cache
        Function._experimental_autograph_options Function._function_cache Function._function_type
        Function._generate_tracing_options Function._jit_compile Function._name
        Function._reduce_retracing Function._shared_rendezvous Function._created_variables
        Function._initialize_uninitialized_variables""",
    pywrap_saved_model: "fingerprinting.CreateFingerprintDef",
    pywrap_tf_session: "TF_GraphImportGraphDefWithResults",
    record: "could_possibly_record record_operation stop_recording",
    resource_variable_ops: "_set_handle_shapes_and_types",
    save: "_build_meta_graph",
    save_context: "in_save_context",
    saved_model_pb2: "SavedModel",
    tf: "Tensor._USE_EQUALITY TensorShape._v2_behavior __internal__.record_gradient",
    tf_decorator: "make_decorator",
    tf_stack: "GraphDebugInfoBuilder.AppendGraphDebugInfo",
    trace_type: "InternalTracingContext from_value",
    tracing_compilation: "ScopeType.VARIABLE_CREATION _maybe_define_function",
    while_v2: "_WhileBodyGradFuncGraph _build_while_op",
}
require(tf.__version__, NEEDED)

FunctionDef = function_pb2.FunctionDef
OpDef = op_def_pb2.OpDef
SavedModel = saved_model_pb2.SavedModel
FingerprintDef = fingerprint_pb2.FingerprintDef
Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
FunctionCache = function_cache.FunctionCache
stop_recording = record.stop_recording
is_recording = record.could_possibly_record
unique_id = ops.uid
is_op_determinism_enabled = config.is_op_determinism_enabled
is_saving = save_context.in_save_context

# Registries and the runtime


def op_def(op: str) -> Any | None:
    return op_def_registry.get(op)


def kernel_defs(op: str) -> Sequence[Any]:
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def devices_are_listed() -> bool:
    """Whether TensorFlow has looked for devices, after which no new one is noticed."""
    current = context.context_safe()
    return current is not None and (current._initialized or current._physical_devices is not None)


def current_device() -> str:
    """What the open `tf.device` scopes ask for, in the graph being built and around it."""
    around = tf.DeviceSpec.from_string(context.context().device_name)
    inner = tf.DeviceSpec.from_string(device_util.current() or "")
    return str(around.make_merged_spec(inner).to_string())


def restart_seeded_ops() -> None:
    """Makes each seeded random op begin its sequence again, without setting a global seed."""
    context.context().clear_kernel_cache()


def inferred_shapes(graph_def: Any) -> dict[str, list[tf.TensorShape]]:
    """Each node's shapes, in a third of the time that `import_graph_def` takes."""
    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    with c_api_util.tf_buffer(graph_def.SerializeToString()) as buffer, graph._c_graph.get() as raw:
        results = pywrap_tf_session.TF_GraphImportGraphDefWithResults(raw, buffer, options.options)
    c_api_util.ScopedTFImportGraphDefResults(results)  # Frees them.
    operations = (ops.Operation._from_c_op(op, graph) for op in graph.new_operations())
    return {op.name: [tensor.shape for tensor in op.outputs] for op in operations}


# SavedModels

# Every TensorFlow 2 export builds its MetaGraphDef here, before it writes anything.
BUILD_META_GRAPH = (save, "_build_meta_graph")
SAVE_BUILDER = (builder_impl._SavedModelBuilder, "save")


def meta_graphs_of(builder: Any) -> Sequence[Any]:
    """The MetaGraphDefs that a TensorFlow 1 SavedModelBuilder is about to write."""
    return list(builder._saved_model.meta_graphs)


def debug_info_of(graph: tf.Graph) -> Any:
    """The source lines of the functions in a graph that is being exported."""
    builder = tf_stack.GraphDebugInfoBuilder()
    for name, function in library_of(graph).items():
        if isinstance(function, atomic_function.AtomicFunction):
            builder.AppendGraphDebugInfo(name, function.graph_debug_info)
    return builder.Build()


def read_profile(serialized: bytes) -> Any:
    """An XSpace, as `tf.profiler` writes it."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(serialized)


def asset_names(saved_model: Any) -> set[str]:
    """The files below assets/ that a SavedModel lists. TensorFlow 1 lists them in a collection."""
    names = set()
    for meta_graph in saved_model.meta_graphs:
        assets = list(meta_graph.asset_file_def)
        collection = meta_graph.collection_def.get(tf.saved_model.ASSETS_KEY)
        for packed in collection.any_list.value if collection else ():
            assets.append(meta_graph_pb2.AssetFileDef())
            packed.Unpack(assets[-1])
        names |= {asset.filename for asset in assets}
    return names


def fingerprint_of(folder: str) -> Any:
    return FingerprintDef.FromString(pywrap_saved_model.fingerprinting.CreateFingerprintDef(folder))


# Graphs under construction


class _ScratchGraph(func_graph.FuncGraph):
    """Makes each integer constant once. They would be a third of all that rules trace."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._constants: dict[Any, tf.Operation] = {}

    def _create_op_internal(self, op_type: str, *args: Any, **kwargs: Any) -> Any:
        key = (
            self._key_of_constant(kwargs["attrs"])
            if op_type == "Const" and "attrs" in kwargs
            else None
        )
        if key in self._constants:
            return self._constants[key]
        op = super()._create_op_internal(op_type, *args, **kwargs)
        if key is not None:
            self._constants[key] = op
        return op

    def _key_of_constant(self, attrs: Mapping[str, Any]) -> Any:
        """None for one that is not to be shared."""
        waits = any(scope.control_inputs for scope in self._control_dependencies_stack)
        if waits or self._colocation_stack or not tf.as_dtype(attrs["dtype"].type).is_integer:
            return None
        devices = tuple(spec.display_name for spec in self._device_function_stack.peek_objs())
        return attrs["value"].SerializeToString(), devices, frozenset(self._attr_scope_map)


@contextmanager
def scratch_graph(name: str) -> Iterator[tf.Graph]:
    """A function graph that sees none of the caller's tapes, devices, scopes or strategy."""
    # `==` compares tensors' values only where the outermost context is eager.
    with stop_recording(), tf.Graph().as_default(), context.eager_mode():
        graph = _ScratchGraph(name)
        graph._add_control_dependencies = True  # So that checks inside a cond's branches run.
        with graph.as_default():
            yield graph


@contextmanager
def v2_semantics() -> Iterator[None]:
    """`==` on tensors and indexing of shapes as rules expect, in a process that turned them off."""
    v1 = tf.compat.v1
    equality, shapes = tf.Tensor._USE_EQUALITY, tf.TensorShape([])._v2_behavior
    with ExitStack() as restore:
        if not equality:
            v1.enable_tensor_equality()
            restore.callback(v1.disable_tensor_equality)
        if not shapes:
            v1.enable_v2_tensorshape()
            restore.callback(v1.disable_v2_tensorshape)
        yield


def library_of(graph: tf.Graph) -> Mapping[str, Any]:
    """The AtomicFunctions that a graph holds, by name."""
    functions: Mapping[str, Any] = graph._functions
    return functions


def add_to_library(graph: tf.Graph, function: Any) -> None:
    graph._add_function_recursive(function)


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    held = handle_data_util.get_resource_handle_data(handle).shape_and_type
    if not held or not held[0].dtype:
        return None
    return tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype)


def set_variable_spec(handle: tf.Tensor, spec: tf.TensorSpec) -> None:
    data = handle_data_util.create_handle_data(spec.shape, spec.dtype)
    resource_variable_ops._set_handle_shapes_and_types(handle, data, True)


def set_op_attr(op: tf.Operation, name: str, value: Any) -> None:
    op._set_attr(name, value)


@contextmanager
def attr_scope(name: str, value: Any) -> Iterator[None]:
    """Gives each new op this attribute, or with None stops doing that."""
    graph = tf.compat.v1.get_default_graph()
    # TensorFlow's own scope raises if it is told to leave out what it does not have.
    with graph._attr_scope({name: value} if value or name in graph._attr_scope_map else {}):
        yield


def create_op(
    op_type: str, inputs: Sequence[tf.Tensor], attrs: Mapping[str, Any], name: str
) -> tf.Operation:
    """Adds an op to the default graph, and tells the open tapes of it."""
    op = tf.compat.v1.get_default_graph()._create_op_internal(
        op_type, list(inputs), name=name, attrs=dict(attrs)
    )
    own = attrs["_gradient_op_type"].s.decode() if "_gradient_op_type" in attrs else ""
    gradient = registered_gradient(own) if own.startswith("Custom") else None
    if gradient is not None:  # A tape would go by the op's type.
        backward = functools.partial(gradient, op)
        record.record_operation(op_type, op.outputs, list(op.inputs), backward)
    elif op.outputs and record.could_possibly_record():
        pairs = [(attr.name, op.get_attr(attr.name)) for attr in op.op_def.attr]
        flat = tuple(item for pair in pairs for item in pair)
        tf.__internal__.record_gradient(op_type, list(op.inputs), flat, op.outputs)
    return op


def for_higher_order_tapes(
    make_op: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]], inputs: Sequence[tf.Tensor]
) -> Sequence[tf.Tensor]:
    """Runs `make_op`. Its cond or loop is wrapped in a function if nested tapes need that."""
    outputs: Sequence[tf.Tensor] = control_flow_util_v2.run_as_function_for_tape_gradients(
        make_op, list(inputs)
    )
    return outputs


def higher_order_tape_watches(inputs: Sequence[tf.Tensor]) -> bool:
    watching = gradients_util.PossibleTapeGradientTypes(inputs)
    return bool(watching == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER)


# Gradients of imported ops


def gradient_of_call(op: tf.Operation) -> Any | None:
    return op._gradient_function


def set_gradient_of_call(op: tf.Operation, gradient: Any) -> None:
    op._gradient_function = gradient


def gradient_through(function: Any) -> Any:
    """The gradient for calls of an AtomicFunction."""
    return ConcreteFunction(function)._get_gradient_function()


def registered_gradient(name: str) -> Any | None:
    try:
        return ops._gradient_registry.lookup(name)
    except LookupError:
        return None


def has_gradient_entry(op: str) -> bool:
    """Whether `op` has a gradient function, or is registered as having no gradient."""
    return op in ops._gradient_registry.list()


def clear_op_attr(op: tf.Operation, name: str) -> None:
    op._clear_attr(name)


def is_stock_derivative(name: str) -> bool:
    """Whether a custom gradient is TensorFlow's own, more exact, form of the plain derivative."""
    function = registered_gradient(name)
    for captured in ("tape_grad_fn", "grad_fn"):
        closure = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        function = closure.get(captured)
    function = inspect.unwrap(function) if function else None
    origin = (
        getattr(function, "__module__", ""),
        getattr(function, "__qualname__", "").split(".")[0],
    )
    return origin in (
        ("tensorflow.python.ops.math_ops", "tanh"),
        ("tensorflow.python.ops.nn_impl", "swish"),
    )


# Importing functions


class _RewrittenFunction(atomic_function.AtomicFunction):
    """Keeps the original alive for its Python callbacks, and reports errors at its lines."""

    original: Any = None

    @property
    def graph_debug_info(self) -> Any:
        return self.original.graph_debug_info if self.original else super().graph_debug_info


def import_function(function_def: Any, callees: Sequence[Any]) -> tf.Graph:
    """A FuncGraph for a FunctionDef whose callees are the given AtomicFunctions."""
    with stop_recording(), tf.Graph().as_default() as outer:
        for callee in callees:
            add_to_library(outer, callee)
        editable = FunctionDef()
        editable.CopyFrom(function_def)
        graph = function_def_to_graph.function_def_to_graph(editable, propagate_device_spec=True)
    for callee in callees:
        add_to_library(graph, callee)
    if asks_for_xla(function_def.attr) and (callees or _slices_at_a_computed_place(graph)):
        # Otherwise the gradient of a cond keeps tensors in Optionals, and that of a Slice pads by
        # a computed amount; XLA has neither. But its own gradient of a Slice has no gradient.
        graph._set_control_flow_context(control_flow_ops.XLAControlFlowContext())
    return graph


def _slices_at_a_computed_place(graph: tf.Graph) -> bool:
    slices = (op for op in graph.get_operations() if op.type == "Slice")
    return any(tf.get_static_value(op.inputs[1]) is None for op in slices)


def asks_for_xla(attrs: Mapping[str, Any]) -> bool:
    """Whether a function with these attributes is compiled, as under `jit_compile=True`."""
    return "_XlaMustCompile" in attrs and bool(attrs["_XlaMustCompile"].b)


def register_function(
    function_def: Any, graph: tf.Graph, original: Any | None, function_type: Any = None
) -> Any:
    """An AtomicFunction for the proto itself: exporting `graph` would drop the handle data."""
    current = context.context()
    current.add_function_def(function_def)
    options = original.call_options if original else atomic_function.CallOptions()
    function = _RewrittenFunction(
        function_def.signature.name,
        current,
        function_type or function_type_utils.derive_from_graph(graph),
        list(library_of(graph).values()),
        dataclasses.replace(options, is_stateful=function_def.signature.is_stateful),
        cached_graph=graph,
    )
    function.original = original
    graph.collective_manager_ids_used = options.collective_manager_ids_used
    return function


def atomic_of(concrete: Any) -> Any:
    return concrete._inference_function


def adopt_interface(graph: tf.Graph, concrete: Any, function_type: Any) -> None:
    """Gives an imported graph the captures, variables and structures of `concrete`."""
    old = concrete.graph
    twins = {id(before): after for before, after in zip(old.inputs, graph.inputs, strict=True)}
    captures, adopted = old.function_captures, graph.function_captures
    for key, external in captures.by_val_external.items():
        internal = twins[id(captures.by_val_internal[key])]
        adopted.add_or_replace(key, external, internal, captures.by_val_tracetype[key])
    for key, closure in captures.by_ref_external.items():
        placeholder = captures.by_ref_internal[key]
        parts = [twins[id(part)] for part in tf.nest.flatten(placeholder, expand_composites=True)]
        with graph.as_default():
            internal = tf.nest.pack_sequence_as(placeholder, parts, expand_composites=True)
        adopted.add_or_replace(key, closure, internal, captures.by_ref_tracetype[key], True)
    adopted.control = captures.control
    graph.name = old.name
    graph.structured_input_signature = old.structured_input_signature
    with graph.as_default():
        graph.structured_outputs = function_type.pack_output(list(graph.outputs))
    graph._weak_variables = old._weak_variables
    graph._collections = old._collections
    if not old.saveable:
        graph.mark_as_unsaveable(old.saving_errors)


def concrete_like(original: Any, function: Any) -> Any:
    """A ConcreteFunction around an AtomicFunction, which is called as `original` is."""
    concrete = ConcreteFunction(function)
    concrete._captured_inputs = list(original._captured_inputs)
    concrete._arg_keywords = original._arg_keywords
    concrete._num_positional_args = original._num_positional_args
    concrete._original_collector = original._garbage_collector  # It would dismantle the original.
    concrete._garbage_collector = concrete_function.ConcreteFunctionGarbageCollector(function.graph)
    concrete._garbage_collector.release()
    return concrete


def returning(function_type: Any, outputs: Any) -> Any:
    """The FunctionType with other outputs: a nest of tensors and their specs."""
    tracing = trace_type.InternalTracingContext(is_legacy_signature=True)
    return type(function_type)(
        function_type.parameters.values(),
        captures=function_type.captures,
        return_annotation=trace_type.from_value(outputs, tracing),
    )


def become(concrete: Any, replacement: Any) -> None:
    """Turns `concrete` into `replacement`, for the caller that already holds it."""
    vars(concrete).update(vars(replacement))


def copy_of(concrete: Any) -> Any:
    """It stays as it is when `concrete` becomes another."""
    copy = object.__new__(type(concrete))
    become(copy, concrete)
    return copy


def call_flat(concrete: Any, inputs: list[Any], captures: list[Any]) -> Any:
    """Runs the function's own graph, though its calls may be diverted."""
    return ConcreteFunction._call_flat(concrete, inputs, captures)


def divert(concrete: Any, function: Any, run: Callable[[Any, list[Any]], Any]) -> None:
    """An eager call of the tf.function that picks this trace goes to `run(function, inputs)`."""
    owner = weakref.ref(function)

    def diverted(tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        caller = current_call.get()[0]
        if caller is not None and caller is owner() and context.executing_eagerly():
            return run(caller, tensor_inputs)
        return call_flat(concrete, tensor_inputs, captured_inputs)

    concrete._call_flat = diverted


# tf.function


# The function being called, and its real (args, kwargs). A trace sees only placeholders.
current_call: ContextVar[tuple[Any, Any]] = ContextVar("graphfix_call", default=(None, ((), {})))


class Caller(NamedTuple):
    """What a rewrite has to know of a call, though TensorFlow would use one trace for all."""

    compiles: bool = False  # XLA compiles the function that makes it.
    has_tape: bool = False  # It is recorded, and the function has `jit_compile=True`.


_latest_caller: ContextVar[tuple[Any, Caller]] = ContextVar("graphfix_caller")


def _in_xla_context() -> bool:
    graph = None if context.executing_eagerly() else tf.compat.v1.get_default_graph()
    return bool(graph and control_flow_util.GraphOrParentsInXlaContext(graph))


def has_loops(concrete: Any) -> bool:
    functions = [atomic_of(concrete), *library_of(concrete.graph).values()]
    ops = (node.op for function in functions for node in function.cached_definition.node_def)
    return not {"While", "StatelessWhile"}.isdisjoint(ops)


class _FinishingCache(function_cache.FunctionCache):
    """Hands each new trace to a callback before it is first called, and files it by its caller."""

    finish: Callable[[Any, Any], None] | None = None
    caller: Callable[[], Caller] = Caller

    def add(self, fn: Any, context: Any = None) -> None:
        if self.finish is not None:
            self.finish(fn, context)
        fn._graphfix_has_loops = has_loops(fn)
        super().add(fn, (context, self.caller()))

    def lookup(self, function_type: Any, context: Any = None) -> Any:
        caller = self.caller()
        found = super().lookup(function_type, (context, caller))
        if found is not None:
            return found
        found = super().lookup(
            function_type, (context, Caller(caller.compiles, not caller.has_tape))
        )
        return None if found is None or found._graphfix_has_loops else found  # A tape is no matter.

    def generalize(self, context: Any, function_type: Any) -> Any:
        return super().generalize((context, self.caller()), function_type)


class _CacheOfOneType(_FinishingCache):
    """Has each trace made for a given type, however specific the arguments are."""

    function_type: Any

    def __bool__(self) -> bool:
        return True  # An empty cache is not asked.

    def generalize(self, context: Any, function_type: Any) -> Any:
        return self.function_type


class InterceptedFunction(polymorphic_function.Function):
    """A tf.function whose subclass wraps each trace, and edits it before its first call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _FinishingCache()
        self.unfinished: Any = None

    @classmethod
    def like(cls, function: Any, python_function: Any = None) -> Any:
        """An untraced function with the settings of the tf.function `function`."""
        twin = cls(
            python_function or function.python_function,
            function._name,
            input_signature=function.input_signature if python_function else None,
            autograph=function._autograph,
            jit_compile=function._jit_compile,
            reduce_retracing=function._reduce_retracing,
            experimental_attributes=function._attributes,
            experimental_autograph_options=function._experimental_autograph_options,
        )
        twin._shared_rendezvous = function._shared_rendezvous
        if python_function is None:
            # A loaded function has a signature that its Python function does not show.
            twin._function_type = function._function_type
            twin._default_values = function._default_values
        return twin

    @property
    def compiles(self) -> bool:
        return is_compiled(self)

    def stop_compiling(self) -> None:
        """For a function that has yet to be traced."""
        self._jit_compile: bool | None = None if self.compiles else self._jit_compile

    def trace_like(self, concrete: Any) -> Any:
        """Its first trace, for the signature of `concrete`, which the current call has picked."""
        self._function_cache, self._reduce_retracing = _CacheOfOneType(), True
        self._function_cache.function_type = concrete.function_type
        args, kwargs = current_call.get()[1]
        return self.get_concrete_function(*args, **kwargs)

    @property
    def function_spec(self) -> Any:
        """What is saved. A loaded function would compile whole what was split into regions."""
        spec = super().function_spec
        if any(not asks_for_xla(f.function_def.attr) for f in self._function_cache.values()):
            spec._jit_compile = self._jit_compile and None
        return spec

    def inherit(self, parent: Any, shares_report: bool = True) -> None:
        """Takes over the subclass's settings, in a copy that TensorFlow made of `parent`."""
        raise NotImplementedError

    def trace(self, python_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def finish(self, concrete: Any) -> None:
        raise NotImplementedError

    def _generate_tracing_options(self, fn: Any, scope_type: Any) -> Any:
        options = super()._generate_tracing_options(fn, scope_type)
        converted, owner = options.python_function, weakref.proxy(self)

        def traced(*args: Any, **kwargs: Any) -> Any:
            return owner.trace(converted, *args, **kwargs)

        options.python_function = tf_decorator.make_decorator(converted, traced)
        self._function_cache.finish = lambda *trace: owner.finish_if_it_runs(*trace)
        self._function_cache.caller = lambda: owner.caller()
        return options

    def finish_if_it_runs(self, concrete: Any, context: Any) -> None:
        """A trace that creates variables is followed by one that does not, and that one is run."""
        is_first = context.scope_type == tracing_compilation.ScopeType.VARIABLE_CREATION
        if is_first and self._created_variables:
            self.unfinished = concrete
        else:
            self.finish(concrete)

    def _initialize_uninitialized_variables(self, initializers: Any) -> Any:
        first, self.unfinished = self.unfinished, None
        try:
            return super()._initialize_uninitialized_variables(initializers)
        except Exception:
            if first is not None:  # TensorFlow falls back on running it.
                self.finish(first)
            raise

    def caller(self) -> Caller:
        called, caller = _latest_caller.get((None, Caller()))
        return caller if called is self else Caller(_in_xla_context())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # From here on, `jit_compile=True` makes it look as if the caller were compiled.
        token = _latest_caller.set(
            (self, Caller(_in_xla_context(), self.compiles and is_recording()))
        )
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _latest_caller.reset(token)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        token = current_call.set((self, (args, kwargs)))
        try:
            return super()._call(*args, **kwargs)
        finally:
            current_call.reset(token)

    def _clone(self, python_function: Any) -> Any:
        # `strategy.run` calls a clone, which would otherwise be a stock function.
        clone = self.like(self, python_function)
        clone.inherit(self)
        return clone

    def __get__(self, instance: Any, owner: Any) -> Any:
        is_new = instance is not None and not isinstance(instance, tf.__internal__.CompositeTensor)
        is_new = is_new and instance not in self._descriptor_cache
        method = super().__get__(instance, owner)
        if is_new:
            method.inherit(self, shares_report=False)
        return method


def is_compiled(function: Any) -> bool:
    """Whether a tf.function was made with `jit_compile=True`."""
    return bool(function._jit_compile)


def layers_of(model: Any) -> list[Any]:
    """A Keras model's layers at any depth. Keras has no public way to those inside a layer."""
    return list(getattr(model, "_flatten_layers", lambda: model.layers)())


def decorate_like(python_function: Any, function: Any) -> Any:
    """Gives `function` the name, docstring and signature that `tf.function` would."""
    return tf_decorator.make_decorator(python_function, function, decorator_name="tf.function")


# Places at which tracing is intercepted, as (module, attribute).

BUILD_LOOP = (while_v2, "_build_while_op")
DEFINE_FUNCTION = (tracing_compilation, "_maybe_define_function")
DECLARE_SHAPES = (ops.Operation, "_set_shape_list_attr")
MAKE_STAND_IN = (gen_functional_ops, "fake_param")
DENSIFICATION_WARNINGS = (indexed_slices, "warnings")
DECODE_VARIANT = (
    (gen_ragged_conversion_ops, "ragged_tensor_from_variant"),
    (gen_sparse_ops, "deserialize_sparse"),
)


def is_traced_in_a_loop() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not isinstance(graph, control_flow_util_v2.WhileBodyFuncGraph):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_gradient_body(graph: tf.Graph) -> bool:
    return isinstance(graph, while_v2._WhileBodyGradFuncGraph)
