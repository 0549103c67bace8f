"""The ops that can be padded. A region that has any other op on a varying shape is not."""

from __future__ import annotations

from graphfix.ext import Node
from graphfix.ext.ops import Family, facts, joined

from ..operands import PaddingRule
from . import arithmetic, examples, indexing, matrices, reshaping, slicing, windows

RULES: dict[str, PaddingRule] = joined(
    *(f.RULES for f in (arithmetic, examples, indexing, matrices, reshaping, slicing, windows))
)


def is_product(node: Node) -> bool:
    """Whether it multiplies matrices, or slides a window."""
    return facts(node.op).family is Family.PRODUCT or node.op in windows.RULES
