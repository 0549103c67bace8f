"""The generic rule suite: a Record says what to try, and the checks here are the same for all."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hypothesis
import numpy as np
import pytest
import tensorflow as tf

import graphfix
from graphfix.engine.registry import all_rules
from tests.support.compare import assert_same, floats_in, loose_spec, with_gradients
from tests.support.graphs import grappler, ops_in, target_without
from tests.support.tangents import with_tangents

# Older kernels lack some of the checks, and then read out of bounds or crash.
_STOCK_CHECKS_ITS_INPUT = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)
# TensorFlow gives these zero tangents, as it cannot differentiate their gradients.
_STOCK_LOSES_TANGENTS = {"sparse_add"}


@dataclass(eq=False)
class Record:
    rule: str
    call: Callable[..., Any]  # Stock TensorFlow code that holds the rule's op.
    examples: Sequence[tuple[Any, ...]]  # Arguments as arrays. Put an ordinary example first.
    label: str = ""  # Tells the records of one rule apart.
    invalid: Sequence[tuple[Any, ...]] = ()  # Stock fails on these, and so must the rule.
    invalid_values: Sequence[tuple[Any, ...]] = ()  # Likewise, but under `validate` only.
    strategy: Any = None  # A hypothesis strategy for further examples.
    gradients: int = 1  # The highest order that stock TensorFlow has.
    legal_on: Sequence[str] = ("gpu@1.15", "gpu@2.4", "gpu@2.15", "gpu@2.22")
    # Whether the op's ordinary kernel counts. If not, the rule is for dtypes that a GPU lacks.
    replaces_kernel: bool = True
    base: str = "gpu@2.22"  # The profile that the rule is tried on.
    xla: bool = True  # Off only where the size of an output depends on the data.
    host_kernel: str = ""  # The op that does its index work between XLA's regions, on a CPU.
    _functions: dict[Any, Any] = field(default_factory=dict)

    @property
    def id(self):
        return f"{self.rule}-{self.label}" if self.label else self.rule

    def target(self, base=None):
        base = base or self.base
        ops = next(rule.ops for rule in all_rules() if rule.name == self.rule)
        return target_without(*ops, base=base) if self.replaces_kernel else base

    def functions(self, args, spec_of=loose_spec, **options):
        """Stock and optimized, traced once per signature. Asserts that the rule fired."""
        signature = tuple(map(spec_of, args))
        key = signature, tuple(options.items())
        if key not in self._functions:
            stock = tf.function(self.call, input_signature=signature, autograph=False)
            ours = graphfix.optimize(stock, **{"target": self.target(), **options})
            ours.get_concrete_function()
            assert self.rule in ours.report.fired, str(ours.report)
            left = [f for f in ours.report.problems if f.action != "rewritten"]
            assert not left, str(ours.report)
            self._functions[key] = stock, ours
        return self._functions[key]


def all_records():
    """The RECORDS of each `*_records.py` below tests/passes."""
    root = Path(__file__).parents[2]
    paths = sorted(root.glob("tests/passes/**/*_records.py"))
    names = [".".join(path.relative_to(root).with_suffix("").parts) for path in paths]
    return [record for name in names for record in importlib.import_module(name).RECORDS]


def _tensors(example):
    return [tf.constant(np.asarray(x)) if not tf.is_tensor(x) else x for x in example]


def _compare(record, example, spec_of=loose_spec, order=0):
    args = _tensors(example)
    stock, ours = record.functions(args, spec_of)
    for _ in range(order if floats_in(args) else 0):
        stock, ours = with_gradients(stock), with_gradients(ours)
    assert_same(ours(*args), stock(*args))


def check_values(record):
    for enabled in (True, False):
        with grappler(enabled):
            for example in record.examples:
                _compare(record, example)


def check_static_and_unknown_shapes(record):
    _compare(record, record.examples[0], tf.type_spec_from_value)
    _compare(record, record.examples[0], lambda x: tf.TensorSpec(None, x.dtype))


def check_gradients(record):
    for example in record.examples:
        _compare(record, example, order=1)
    if record.gradients > 1:
        _compare(record, record.examples[0], order=2)
    if record.rule not in _STOCK_LOSES_TANGENTS:
        check_tangents(record)


def check_tangents(record):
    """Forward mode, if stock has it, on the examples that share the first one's trace."""
    examples = [_tensors(example) for example in record.examples]
    stock, ours = record.functions(examples[0])
    for args in examples:
        if not floats_in(args) or record.functions(args)[0] is not stock:
            continue
        try:
            want = with_tangents(stock)(*args)[1]
        except (AttributeError, LookupError, NotImplementedError, SystemError, tf.errors.OpError):
            return
        got = with_tangents(ours)(*args)[1]
        # Stock divides by the size of an empty segment.
        want = [tf.where(b == b, b, a) for a, b in zip(got, want, strict=True)]
        assert_same(got, want)


def check_legality(record):
    """On each runtime, nothing is left that it lacks, and a second rewrite finds nothing to do."""
    for base in record.legal_on:
        target = record.target(base)
        args = _tensors(record.examples[0])
        stock = record.functions(args)[0].get_concrete_function()
        rewritten = graphfix.rewrite(stock, target=target, strict=True)
        assert not graphfix.check(rewritten.graph, target=target).problems
        assert "While" not in ops_in(rewritten.graph)


def check_compiles(record):
    """What the rule emits compiles under XLA, and gives the same there."""
    args = _tensors(record.examples[0])
    stock, ours = record.functions(args)
    concrete = ours.get_concrete_function()
    graph_def = concrete.graph.as_graph_def()
    for node in graph_def.node:
        # Mapping the inputs leaves these unused, but the XLA of TensorFlow 2.15 refuses them.
        if node.op == "Placeholder":
            dtype, node.op = node.attr["dtype"].type, "Const"
            node.ClearField("attr")
            node.attr["dtype"].type = node.attr["value"].tensor.dtype = dtype

    @tf.function(jit_compile=True, autograph=False)
    def compiled(*inputs):
        fed = {tensor.name: x for tensor, x in zip(concrete.inputs, inputs, strict=True)}
        return tf.graph_util.import_graph_def(graph_def, fed, [t.name for t in concrete.outputs])

    got = compiled(*tf.nest.flatten(args, expand_composites=True))
    assert_same(got, tf.nest.flatten(stock(*args), expand_composites=True))


def check_invalid_input_fails(record):
    cases = [(example, False) for example in record.invalid]
    for example, validate in cases + [(example, True) for example in record.invalid_values]:
        args = _tensors(example)
        stock, ours = record.functions(args, validate=True) if validate else record.functions(args)
        for function in (stock, ours) if _STOCK_CHECKS_ITS_INPUT else (ours,):
            with pytest.raises(tf.errors.OpError):
                function(*args)
    if record.invalid_values:
        args = _tensors(record.examples[0])
        stock, ours = record.functions(args, validate=True)
        assert_same(ours(*args), stock(*args))


def check_generated_examples(record):
    @hypothesis.given(record.strategy)
    def agrees(example):
        _compare(record, example, order=min(record.gradients, 1))

    agrees()
