"""What the records say of one node, given its attributes and types."""

from __future__ import annotations

import string
from collections.abc import Sequence

from graphfix.ir.graph import Node
from graphfix.ops.record import Fails
from graphfix.ops.table import facts


def misstates_shapes(node: Node) -> bool:
    """Whether it declares vectors, and gives scalars, for the results that it is not asked for.

    A loop in a cond keeps those for its gradient, and then fails.
    """
    asks = {"SelfAdjointEigV2": "compute_v", "Svd": "compute_uv"}.get(node.op)
    return asks is not None and not node.attr(asks)


def may_fail(node: Node) -> bool:
    """Whether the values in its data could make the CPU's kernel raise."""
    fails = facts(node.op).fails
    return (
        bool(node.attr("T").is_integer) if fails is Fails.ON_INTEGERS else fails is not Fails.NEVER
    )


def product_axes(node: Node, ranks: Sequence[int]) -> tuple[list[str], str, str]:
    """A letter for each axis of a product's operands, for those of its result, and for its batch.

    A batched matmul of ranks 4 and 3 gives ["abik", "bkj"], "abij" and "ab". The batch is what an
    ellipsis stands for, or comes before the matrices. Only its axes may be broadcast.
    """
    if node.op == "Einsum":
        operands, _, result = node.attr("equation").partition("->")
        terms = operands.split(",")
    else:
        left, right = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        terms = ["...ki" if node.attr(left) else "...ik", "...jk" if node.attr(right) else "...kj"]
        result = "...ij"
    counts = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in "".join(terms))
    batch = spare[: max(0, *counts)]
    named = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, counts, strict=True)]
    return named, result.replace("...", batch), batch


def ignores_bad_indices(node: Node) -> bool:
    return bool(node.attr("bad_indices_policy", "") == "IGNORE")
