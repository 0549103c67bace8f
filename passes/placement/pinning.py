"""The last resort: what a GPU still cannot run is given to the host."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

import tensorflow as tf

from graphfix.ext import Action, Context, Node, Pass, Severity, Stage
from graphfix.ext.analysis import device_of, housekeeping, is_call, on_host
from graphfix.ext.ir import LOOPS
from graphfix.ext.targets import Fallback, Obstacle
from graphfix.ext.variants import RAGGED, Variants, describe_crash, variants_at

from ..common.devices import pin_to_host
from .pin_cut import Cut, is_light
from .pin_groups import Groups
from .pin_roles import Callers, bypassed, is_compiled

_UNPLACEABLE = ("unknown-op", "missing-op")

# They only name or hold data. The ops that work on it are reported instead.
_DECLARATIONS = frozenset(
    """AnonymousHashTable Const HashTable HashTableV2 Identity MutableDenseHashTableV2
    MutableHashTableOfTensorsV2 MutableHashTableV2 Placeholder PlaceholderWithDefault
    ReadVariableOp VarHandleOp VariableV2""".split()
)
_INPUT_PIPELINE = ("Dataset", "Iterator")


class Pin(Pass):
    """Pins to the host what a GPU cannot run, and what saves copies by running beside it."""

    name = "pin"
    stage = Stage.PLACE
    order = 90

    def run(self, context: Context) -> None:
        if context.target.fallback is Fallback.PINNING:
            _Pinning(context).run()
            return
        for node in context.nodes():
            obstacle = context.obstacle(node) if node.op_def is None else None
            if obstacle is not None:
                _report_unplaceable(context, node, obstacle)


class _Pinning:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._graphs = context.graphs()
        self._callers = Callers(self._graphs)
        self._variants = Variants(context.module)

    def run(self) -> None:
        self._note_later_gradients()
        obstacles = self._obstacles()
        # Left alone, the placer finds the host for a saver, and a model comes back unchanged.
        needed = {
            node: obstacle
            for node, obstacle in obstacles.items()
            if node not in self._housekeeping
            or obstacle.code == "variant"
            or self._callers.is_forced(node)
        }
        if not needed:
            return
        for node in needed:
            if node.op == "Const" and node.origin is not None and node.has_attr("_class"):
                # The message of a rewrite's check must not take the rewrite along to the host.
                node.graph.update(node, attrs={"_class": None})
        if self._groups.part_from_given_variables(needed):
            self._context.note(
                "nodes that need the host are no longer colocated with the function's variables, "
                "since those stay where they were made"
            )
        followers = {n: by for n, by in self._groups.followers(needed).items() if not on_host(n)}
        seeds = [n for n in (*needed, *followers) if n.op != "Const" and self._is_step(n)]
        cut = Cut(self._context.target, {*needed, *followers}, self._is_free)
        grown = cut.grow(seeds)
        for node, obstacle in needed.items():
            self._report_needed(node, obstacle)
        for node, leader in followers.items():
            self._report_follower(node, leader, needed[leader])
        for node in grown:
            self._report_beside(node, "saves-copies", "saves copies by running on the host", "cut")
        for node in (*needed, *followers, *grown):
            pin_to_host(node)
        self._free_calls()

    def _note_later_gradients(self) -> None:
        """The nodes that crash are in a loop's gradient, which may not have been built yet."""
        if self._context.options.strategy != "pin":
            return
        for loop in (node for node in self._variants.nodes if node.op in LOOPS):
            if any(self._variants.held(value).holds(RAGGED) for value in variants_at(loop)):
                self._context.note(
                    "a loop over ragged rows stays, and a gradient that is built after the "
                    "rewrite, as by a tape outside the function, is not pinned and fails on a "
                    "GPU: take the gradient inside, or use the default strategy"
                )
                return

    def _obstacles(self) -> dict[Node, Obstacle]:
        compiled = self._callers.only_through(is_compiled)
        hosted = self._callers.only_through(on_host)
        with_variants = set(self._variants.nodes)
        obstacles = {}
        for node in self._context.nodes():
            obstacle = self._context.obstacle(node)
            if obstacle is not None and obstacle.code in _UNPLACEABLE:
                _report_unplaceable(self._context, node, obstacle)
                continue
            if node in with_variants and not is_call(node) and not on_host(node):
                obstacle = self._variant_obstacle(node) or obstacle
            if obstacle is None or node.graph in compiled:
                continue
            if node.graph not in hosted or device_of(node).device_type is not None:
                obstacles[node] = obstacle
        return obstacles

    def _variant_obstacle(self, node: Node) -> Obstacle | None:
        """What a lookup of the kernel misses, since it depends on what the variant holds."""
        if self._holds_text(node):
            return Obstacle("variant", "a variant of strings cannot be on a GPU", numeric=False)
        if self._variants.crashes_on_gpu(node):
            return Obstacle("variant", describe_crash(node), True)
        obstacle = self._context.obstacle(node)
        sources = (other for v in variants_at(node) for other in self._variants.held(v).foreign)
        if obstacle and any(word in other.op for other in sources for word in _INPUT_PIPELINE):
            reason = f"{node.op} converts the elements of an input pipeline"
            return Obstacle(obstacle.code, reason, numeric=False)
        return None

    def _holds_text(self, node: Node) -> bool:
        return any(self._variants.held(value).holds_text() for value in variants_at(node))

    def _free_calls(self) -> None:
        """A loop or cond carries its values on its own device, which must be able to hold them."""
        for node in self._variants.nodes:
            device = device_of(node)
            if is_call(node) and device.device_type == "GPU" and self._holds_text(node):
                machine = device.replace(device_type=None, device_index=None)
                node.graph.update(node, device=machine.to_string())

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self._context.module, self._graphs)

    @cached_property
    def _housekeeping(self) -> set[Node]:
        return housekeeping(self._graphs)

    @cached_property
    def _bypassed(self) -> set[Node]:
        nodes = bypassed(self._context.module.main)
        functions = self._callers.only_through(nodes.__contains__)
        return nodes.union(*(function.nodes for function in functions))

    def _is_step(self, node: Node) -> bool:
        return node not in self._housekeeping and node not in self._bypassed

    def _is_free(self, node: Node) -> bool:
        return not self._groups.is_tied(node)

    def _report_needed(self, node: Node, obstacle: Obstacle) -> None:
        context = self._context
        if node in self._housekeeping or (not obstacle.numeric and node.op in _DECLARATIONS):
            return
        if node in self._bypassed:
            message = f"{node.op} is bypassed, and stays only in case its name is fetched"
            self._report_harmless(node, "bypassed", message, "replaced")
        elif not obstacle.numeric:
            self._report_harmless(node, obstacle.code, obstacle.reason, node.op)
        else:
            handles_variants = bool(variants_at(node))
            context.record(
                node,
                obstacle.code,
                Severity.CRASH if obstacle.crashes else Severity.HOST,
                Action.PINNED,
                obstacle.reason,
                reasons=context.declines.get(node) or [f"no rule in use rewrites {node.op}"],
                advice="work on flat_values and row_splits instead of mapping over the rows"
                if handles_variants
                else f'write the op another way, or add a rule with @graphfix.rule("{node.op}")',
            )

    def _report_follower(self, node: Node, leader: Node, obstacle: Obstacle) -> None:
        message = f"has to share a device with {leader.name}"
        computes = any(d is not None and (d.is_floating or d.is_complex) for d in _dtypes(node))
        computes = computes and not any(word in node.op for word in _INPUT_PIPELINE)
        is_heavy = is_call(node) or (computes and not is_light(node))
        if not is_heavy or node.op in _DECLARATIONS or not self._is_step(node):
            self._report_beside(node, "colocated", message, leader)
            return
        self._context.record(
            node,
            "colocated",
            Severity.HOST,
            Action.PINNED,
            f"{node.op} {message}",
            reasons=[obstacle.reason],
            advice="remove the colocation, or keep the two from using one variable",
            cause=leader,
        )

    def _report_beside(self, node: Node, code: str, message: str, cause: Hashable) -> None:
        if node.op not in _DECLARATIONS and self._is_step(node):
            self._report_harmless(node, code, f"{node.op} {message}", cause)

    def _report_harmless(self, node: Node, code: str, message: str, cause: Hashable) -> None:
        self._context.record(node, code, Severity.HARMLESS, Action.PINNED, message, cause=cause)


def _dtypes(node: Node) -> list[tf.DType]:
    return [value.dtype for value in (*node.inputs, *node.outputs)]


def _report_unplaceable(context: Context, node: Node, obstacle: Obstacle) -> None:
    severity = Severity.CRASH if obstacle.crashes else Severity.HARMLESS
    reasons = context.declines.get(node, ())
    context.record(node, obstacle.code, severity, Action.LEFT, obstacle.reason, reasons=reasons)
