"""The coverage table: which rule takes over where a target lacks a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from graphfix.custom_ops import shipped
from graphfix.engine.registry import all_passes, all_rules
from graphfix.engine.rules import Rule
from graphfix.ir import ops
from graphfix.targets.names import resolve_target
from graphfix.targets.profile import shipped_profiles
from graphfix.targets.target import KernelTarget, Target

_DTYPES = {
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float32: "f32",
    tf.float64: "f64",
    tf.int32: "i32",
    tf.int64: "i64",
}

_LEGEND = """\
Does the target have a kernel for the op? Where it does not, the op's rules are tried in order.

- `not i64`: yes, except for these among the common dtypes.
- `-`: that TensorFlow does not have the op at all.
- `always`: the rule is faster than the kernel where it applies, so it is tried on every target.

A rule declines what is outside its limits, and whatever would need another op that the target
lacks. The node then stays on the host, and the report says why."""


def coverage() -> str:
    """Markdown that also reads well in a terminal."""
    rules = sorted(all_rules(), key=lambda rule: rule.name)
    targets = [resolve_target(name) for name in (*shipped_profiles(), "xla", "tpu")]
    converting = [rule for rule in rules if rule.for_converters]
    release = ".".join(tf.__version__.split(".")[:2])
    sections = [
        "# Coverage",
        f"What graphfix rewrites. The `xla` and `tpu` columns are those of TensorFlow {release}.",
        "## Ops",
        _LEGEND,
        _table(["Op", *(target.name for target in targets), "Rules (limits)"], _op_rows(targets)),
        "## Converters",
        "For `tflite` and `onnx`, these rules come first. The ones above apply too.",
        _table(["Rule (limits)", "Ops"], ([_with_limits(r), " ".join(r.ops)] for r in converting)),
        "## Rules",
        "These names, and those of the passes, are what `only` and `skip` take.",
        _table(["Rule", "What it does"], ([rule.name, rule.summary] for rule in rules)),
        "## Passes",
        _table(
            ["Pass", "Stage", "What it does"],
            ([p.name, p.stage.name.lower().replace("_", " "), p.summary] for p in all_passes()),
        ),
        "## Custom ops",
        'The shipped library has these for `strategy="custom"`, on `cpu` and `gpu`.',
        _table(["Stock op", "Stand-in"], sorted(shipped.OPS.items())),
    ]
    return "\n\n".join(sections) + "\n"


def manual_page() -> str:
    """The same without the targets' columns, and with one line for each rule."""
    rules = sorted(all_rules(), key=lambda rule: rule.name)

    def listed(chosen: Iterable[Rule]) -> str:
        return "\n".join(
            f"- `{rule.name}`: {', '.join(rule.ops)}{_remarks(rule)}" for rule in chosen
        )

    sections = [
        "# Rules and passes",
        "These are the names that `only` and `skip` take. `graphfix rules` also says how each "
        "rule works, and which targets need it.",
        "## Passes",
        "\n".join(f"- `{item.name}`: {item.summary}" for item in all_passes()),
        "## Rules",
        "A rule is tried where the target lacks the op, or `always` if it is faster. It declines "
        "what is outside the limits in brackets.",
        listed(rule for rule in rules if not rule.for_converters),
        "For `tflite` and `onnx`, these come first:",
        listed(rule for rule in rules if rule.for_converters),
    ]
    return "\n\n".join(sections) + "\n"


def _op_rows(targets: Sequence[Target]) -> list[list[str]]:
    by_op: dict[str, list[Rule]] = {}
    for rule in all_rules():
        for op in () if rule.for_converters else rule.ops:
            by_op.setdefault(op, []).append(rule)
    return [
        [op, *(_cell(op, target) for target in targets), ", ".join(map(_with_limits, rules))]
        for op, rules in sorted(by_op.items())
    ]


def _cell(op: str, target: Target) -> str:
    if isinstance(target, KernelTarget) and target.profile.attrs(op) is None:
        return "-"
    attr, dtypes = _data_types(op)
    if not dtypes:
        return "yes" if target.runs(op) else "no"
    lacking = [dtype for dtype in dtypes if not target.runs(op, **{attr: dtype})]
    if len(lacking) == len(dtypes):
        return "no"
    return f"not {' '.join(_DTYPES[dtype] for dtype in lacking)}" if lacking else "yes"


def _data_types(op: str) -> tuple[str, list[tf.DType]]:
    """The attribute for the op's data, rather than its indices, and the common dtypes it takes."""
    choices = [
        (attr.name, [d for d in _DTYPES if not allowed or d.as_datatype_enum in allowed])
        for attr in getattr(ops.registered_op(op), "attr", ())
        if attr.type == "type"
        for allowed in [attr.allowed_values.list.type]
    ]
    return max(choices, key=lambda choice: len(choice[1]), default=("", []))


def _with_limits(rule: Rule) -> str:
    return rule.name + _remarks(rule)


def _remarks(rule: Rule) -> str:
    remarks = "; ".join(filter(None, ["always" if rule.always else "", rule.limits]))
    return f" ({remarks})" if remarks else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The last column is not padded: its prose would make every line as long as the longest."""
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = 0
    cells.insert(1, ["-" * max(width, 3) for width in widths])
    padded = ([cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
