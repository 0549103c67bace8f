"""Words for findings about an optimizer."""

from __future__ import annotations

import re

from graphfix.ext import Node
from graphfix.ext.analysis import frames_of, users_node

LAZY_OFFER = (
    "lazy_updates=True updates only the rows that were looked up. That changes training: the "
    "other rows stop moving by their momentum, and stop decaying"
)
_NAMES = """Adadelta Adafactor Adagrad AdamW Adamax Nadam Adam Ftrl Lion Momentum RMSprop
    SGD""".split()
_FILE = re.compile(r"optimizer\w*[/\\](?:\w+[/\\])?(\w+)\.py$")


def optimizer_of(node: Node) -> str:
    """By the file that made the node, or else by its op or its scope. It is only for the reader."""
    node = users_node(node)
    files = [found[1] for frame in frames_of(node) if (found := _FILE.search(frame.file))]
    for text in (*files, node.op, *node.name.split("/")):
        for name in _NAMES:
            if name.lower() in text.lower():
                return name
    return "the optimizer"
