"""Ops that a converter has for other integer types only."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from graphfix.ext import Match

from .rules import again, converter_rule

# The inputs that hold axes or sizes. No tensor of these runtimes is too large for int32.
_SETTINGS = {
    "ArgMax": (1,),
    "ArgMin": (1,),
    "ConcatV2": (1,),
    "Mean": (1,),
    "SplitV": (1,),
    "TopKV2": (1,),
}


@converter_rule(*_SETTINGS)
def narrow_settings(node: Match, *inputs: Any) -> Any:
    """Passes axes and sizes as int32, and casts positions that are to be wider."""
    slots = [slot for slot in _SETTINGS[node.op] if inputs[slot].dtype != tf.int32]
    is_wide = node.attr("index_type", tf.int32) != tf.int32
    if not slots and not is_wide:
        node.decline("its axes and sizes are int32 already")
    narrow = [tf.cast(x, tf.int32) if slot in slots else x for slot, x in enumerate(inputs)]
    result = again(node, narrow, index_type=tf.int32)
    return (result[0], tf.cast(result[1], node.attr("index_type"))) if is_wide else result
