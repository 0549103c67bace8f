"""What the benchmark runs: one step, written in several ways."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix

from .peer import PYTHON, Peer

Inputs = tuple[Any, ...]

SUBJECTS = ("stock", "graphfix", "by hand", "TensorArray", "padded")
STOCK, GRAPHFIX, BY_HAND, TENSOR_ARRAY, PADDED = SUBJECTS
EXTRAS = ("fused", "lazy", "stock XLA", "graphfix XLA", "PyTorch", "PyTorch CSR")
FUSED, LAZY, STOCK_XLA, GRAPHFIX_XLA, TORCH, TORCH_CSR = EXTRAS
_OPTIONS: dict[str, Any] = {
    GRAPHFIX: {},
    GRAPHFIX_XLA: {},
    FUSED: {"strategy": "custom"},
    LAZY: {"lazy_updates": True},
}


@dataclass(frozen=True)
class Scenario:
    forms: dict[str, Callable[..., Any]]  # By subject. One without a form is given stock's.
    signature: list[Any]
    batches: dict[str, Callable[[], Inputs]]  # The usual one comes first, and causes the trace.
    # The batch of a stream at this multiple of the usual size, where sizes vary in training.
    stream: Callable[[float], Inputs] | None = None
    is_stateless: bool = True
    extras: tuple[str, ...] = ()
    # By subject: a step of torch_steps.py, and the arrays that it takes before the batch.
    peers: dict[str, tuple[str, list[Any]]] = field(default_factory=dict)

    @property
    def subjects(self) -> list[str]:
        own = {GRAPHFIX, *self.forms, *self.extras} - set(() if PYTHON else self.peers)
        return [subject for subject in (*SUBJECTS, *EXTRAS) if subject in own]

    def usual_batch(self) -> Inputs:
        return next(iter(self.batches.values()))()

    def function(self, subject: str, jit_compile: bool | None = None) -> Any:
        if subject in self.peers:
            return Peer(*self.peers[subject])
        form, compiled = (
            self.forms.get(subject, self.forms[STOCK]),
            subject in (STOCK_XLA, GRAPHFIX_XLA) or jit_compile,
        )
        function = tf.function(form, input_signature=self.signature, jit_compile=compiled)
        return graphfix.optimize(function, **_OPTIONS[subject]) if subject in _OPTIONS else function


def normal(rng: np.random.Generator, *shape: int) -> np.typing.NDArray[np.float32]:
    return rng.standard_normal(shape, np.float32)


def weights(*shape: int) -> tf.Variable:
    return tf.Variable(normal(np.random.default_rng(shape), *shape) / shape[0] ** 0.5)
