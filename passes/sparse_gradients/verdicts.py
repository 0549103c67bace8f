"""Gives a verdict on each densification that is left: harmless, or costly and why."""

from __future__ import annotations

import math

from graphfix.ext import Action, Context, Node, Pass, Severity, Stage
from graphfix.ext.analysis import source_line, users_node
from graphfix.ext.gradients import COSTLY_DENSIFICATION, is_gradient, may_be_slices
from graphfix.ext.ir import RESULT
from graphfix.ext.sizes import Dim, Symbol

from .marks import Mark, mark_of
from .optimizers import LAZY_OFFER, optimizer_of
from .planning import Plan, plan_regions
from .scatters import UPDATES
from .sites import DENSIFIERS, Site, site_of

_COSTLY_BYTES = 1 << 20
_COSTLY_ACTIVATION_BYTES = 1 << 28
_ROWS_PER_ID = 4  # With fewer, the gathered rows are nearly as large as the dense gradient.
_ASSIGNS = {*UPDATES, "AssignVariableOp"}
_ACCEPT = "or accept the cost with graphfix.allow_dense"


class ExplainDensification(Pass):
    """Reports the densified gradients that stay, with what keeps the costly ones dense."""

    name = "explain_densification"
    stage = Stage.SPEED_UP
    order = 45
    explains_densification = True

    def run(self, context: Context) -> None:
        left: dict[tuple[object, str], tuple[Site, Node]] = {}
        for node in context.nodes(*DENSIFIERS):
            site = site_of(context, node)
            if site is not None:
                left.setdefault((site.gather.graph, site.gather.name), (site, node))
        harmless = [
            (site, node)
            for site, node in left.values()
            if not _is_costly(site) and not context.is_generated(site.gather)
        ]
        costly = [(site, node) for site, node in left.values() if _is_costly(site)]
        plans: dict[object, Plan] = {}
        for site, node in costly:
            if site.allowed:
                message = f"{_describe_left(site, node)}, as graphfix.allow_dense accepts"
                context.record(
                    site.gather, "allowed-densification", Severity.HARMLESS, Action.LEFT, message
                )
                continue
            if node.graph not in plans:
                plans[node.graph] = plan_regions(
                    node.graph, lambda n: site_of(context, n) is not None
                )[0]
            reasons, advice = _explain(context, plans[node.graph], node)
            context.record(
                site.gather,
                COSTLY_DENSIFICATION,
                Severity.MEMORY,
                Action.LEFT,
                _describe_left(site, node),
                reasons=reasons,
                advice=f"{advice}, {_ACCEPT}",
            )
        if harmless:
            others = f", and so are those of {len(harmless) - 1} more" if harmless[1:] else ""
            first = _describe_left(*harmless[0])
            message = f"{first}{others}; that is about the size of an activation"
            context.record(
                harmless[0][0].gather,
                "harmless-densification",
                Severity.HARMLESS,
                Action.LEFT,
                message,
            )


def describe(site: Site, fate: str = "is made dense") -> str:
    start = f"the gradient of this gather {fate}"
    if site.dims is None:
        return f"{start} ({site.dtype.name}, of unknown shape)"
    static = math.prod(size for size in site.dims if isinstance(size, int)) * site.dtype.size
    symbols = [_spell(size) for size in site.dims if isinstance(size, Symbol)]
    shape = f"{site.dtype.name}[{', '.join(map(_spell, site.dims))}]"
    if len(symbols) == 1 and isinstance(site.dims[0], Symbol):
        return f"{start} ({shape}, {_spell_bytes(static)} a row)"
    return f"{start} ({shape}, {' x '.join([*symbols, _spell_bytes(static)])})"


def _describe_left(site: Site, densification: Node) -> str:
    """One that has sunk also has a finding that says it was rewritten."""
    has_sunk = mark_of(densification) == Mark.LAST
    return describe(site, "is still made dense, once and last") if has_sunk else describe(site)


def _spell(size: Dim) -> str:
    if isinstance(size, int):
        return str(size)
    return f"{users_node(size.value.node).name.rpartition('/')[2]}.shape[{size.axis}]"


def _spell_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def _is_costly(site: Site) -> bool:
    size = site.static_bytes
    if size is None or size < (_COSTLY_BYTES if site.of_variable else _COSTLY_ACTIVATION_BYTES):
        return False
    rows = site.dims[0] if site.dims else 0
    return site.lookups is None or (isinstance(rows, int) and rows > _ROWS_PER_ID * site.lookups)


def _explain(context: Context, plan: Plan, densification: Node) -> tuple[list[str], str]:
    """What needs every row, and what the user can do about the first such thing."""
    tables = [densification]
    blockers: dict[Node, None] = {}
    for table in tables:
        for user, slot in table.uses:
            if not plan.is_inner(user, slot):
                blockers[user] = None
            elif user in plan.sparse and user not in tables:
                tables.append(user)
    explained = [_blocked_by(context, node) for node in blockers if node.op != "Shape"]
    explained = explained or [("it may be fetched as a Tensor", "fetch its values and indices")]
    reasons = [*context.declines.get(densification, ()), *(reason for reason, _ in explained)]
    return list(dict.fromkeys(reasons))[:4], explained[0][1]


def _blocked_by(context: Context, node: Node) -> tuple[str, str]:
    gather_first = "gather from the variable first and transform the rows afterwards"
    if may_be_slices(node):
        advice = "pass sparse_outputs=True to get IndexedSlices, or apply it inside the function"
        return "the function returns it as a Tensor", advice
    if node.op == RESULT:
        return f"it leaves the function {node.graph.name} as a Tensor", gather_first
    name, line = users_node(node).name, source_line(node)
    place = f"{node.op} ({name}{f' at {line}' if line else ''})"
    if node in context.declines:
        return f"{place} takes it whole: {'; '.join(context.declines[node])}", gather_first
    if "Apply" in node.op or node.op in _ASSIGNS or _feeds_update(node):
        reason = f"{place} is part of the update by {optimizer_of(node)}, which changes every row"
        is_offered = "Apply" not in node.op and not context.options.lazy_updates
        return reason, LAZY_OFFER if is_offered else "use plain SGD or Adagrad for this table"
    return f"{place} needs every row of it", gather_first


def _feeds_update(node: Node) -> bool:
    """Optimizers are a few pointwise ops away from the update of a slot."""
    near = [node]
    for _ in range(3):
        near = [*near, *(user for other in near for user in other.users)]
    return not is_gradient(node) and any(other.op in _ASSIGNS for other in near)
