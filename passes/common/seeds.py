"""A random op with a seed has to keep its values. One without has to keep only its distribution."""

from __future__ import annotations

from graphfix.ext import Node


def is_seeded(node: Node) -> bool:
    return bool(node.attr("seed", 0) or node.attr("seed2", 0))
