"""What TensorFlow raises, and how to say it in a line."""

from __future__ import annotations

import re

import tensorflow as tf

# When a program cannot be traced, run or differentiated.
FAILURES = (tf.errors.OpError, LookupError, ValueError, TypeError, NotImplementedError)


def cause_of(error: Exception) -> str:
    """One line of an error. TensorFlow's own put the message last, under a Python stack."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    lines = [line.strip() for line in text.partition("[[")[0].splitlines() if line.strip()]
    is_last = isinstance(error, tf.errors.OpError) or text.startswith("in user code")
    line = lines[-1 if is_last else 0] if lines else ""
    line = re.sub(r"^\(\d+\) [A-Z_]+: +|\{\{function_node .*?\}\} ", "", line)
    if missing := re.match(r"No gradient defined for .*\(op type: (\w+)\)", line):
        return f"{missing[1]} has no gradient"
    return f"{type(error).__name__}: {line}"[:300]
