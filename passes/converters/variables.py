"""A converter freezes variables, and then finds a tensor where an op expects a handle."""

from __future__ import annotations

from functools import partial

import tensorflow as tf

from graphfix.ext import Action, Context, Pass, Severity, Stage, replace
from graphfix.ext.sizes import variable_spec


class StateVariableShapes(Pass):
    """For a converter: makes a constant of each variable's shape that is asked for."""

    name = "state_variable_shapes"
    stage = Stage.LEGALISE

    def run(self, context: Context) -> None:
        for node in context.nodes("VariableShape") if context.target.converts else ():
            spec, obstacle = variable_spec(node.inputs[0]), context.obstacle(node)
            if obstacle and spec is not None and spec.shape.is_fully_defined():
                code = partial(tf.constant, spec.shape.as_list(), node.output.dtype)
                built = context.build(code, [], like=node)
                context.record(
                    node, obstacle.code, Severity.CRASH, Action.REWRITTEN, obstacle.reason
                )
                replace(node, built.outputs)
