"""Draws a random program, and writes it as Python. Nothing here imports TensorFlow."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from .pieces import (
    BATCH_OF,
    CONDITIONS,
    IN_A_MAP,
    ON_A_CPU,
    PIECES,
    REGISTERS,
    ROW_REGISTERS,
    SUMS,
    UNDER_DETERMINISM,
)

# How often each is drawn. Those that cost the most to run are the rarest.
TARGETS = {"cpu": 24, "gpu": 32, "gpu@1.15": 27, "gpu@2.4": 4, "gpu@2.15": 3, "xla": 8, "tpu": 2}
ROUTES = {"decorator": 89, "file": 11}
# Where each tape is, innermost first.
TAPES = {
    (): 42,
    ("inside",): 37,
    ("outside",): 15,
    ("inside", "inside"): 2,
    ("inside", "outside"): 2,
    ("outside", "outside"): 2,
}
DTYPES = {"float64": 60, "float32": 30, "bfloat16": 7, "float16": 3}
# A row that is long enough for a sum in this dtype to stall.
HALVES = {"bfloat16": 900, "float16": 5000}
_STATEMENTS = {1: 25, 2: 45, 3: 22, 4: 6, 5: 2}
_LIBRARY = """attend count for_rows for_total kernel_matrix last_is_nan nan_flags narrow over_pairs
    row_spec_of spec_of wide with_nan with_width""".split()

_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Setup:
    """How a program is run."""

    target: str | None = "cpu"  # None runs stock TensorFlow alone.
    route: str = "decorator"  # Or "file": saved, rewritten on disk and loaded.
    tapes: tuple[str, ...] = ()
    trains: bool = False  # Whether the innermost gradient is also applied to the variables.
    dtype: str = "float64"
    positive: bool = False  # Whether every float that is fed is, and every seed of a gradient.
    static: bool = False  # Whether the signature has the sizes of the first batch.
    validate: bool = False  # Then a batch with an id that is out of range is tried too.
    deterministic: bool = False
    jit_compile: bool = False  # For graphfix alone: stock XLA compiles few of the programs.
    strategy: str = "rewrite"
    batches: tuple[tuple[int, ...], ...] = ((2, 0, 3),)  # The row lengths of each.


@dataclass(frozen=True)
class Step:
    """A statement. In one with bodies, `{0}` and `{1}` stand for calls of them."""

    text: str
    bodies: tuple[tuple[Step, ...], ...] = ()

    @property
    def result(self) -> str:
        return self.text[0]

    @property
    def is_map(self) -> bool:
        return "map_fn({0}" in self.text

    @property
    def body_result(self) -> str:
        rows = {batch: row for row, batch in BATCH_OF.items()}
        return rows[self.result] if self.is_map else self.result

    def parameters(self, body: tuple[Step, ...]) -> list[str]:
        return sorted(needs(body, {self.body_result}))

    @property
    def reads(self) -> set[str]:
        inner = {name for body in self.bodies for name in self.parameters(body)}
        if self.is_map:
            # A map that reads no row still needs something to count the rows of.
            return {BATCH_OF.get(name, name) for name in inner | _mapped(inner)} | {"w"}
        return inner | _registers_in(self.text[1:])


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    setup: Setup

    def function_source(self) -> str:
        parameters = sorted(needs(self.steps, self.results))
        returned = ", ".join(self.results).replace("t", "tf.convert_to_tensor(t)")
        return "\n".join(_function("program", parameters, self.steps, returned))

    def imports(self) -> str:
        used = sorted(set(re.findall(r"\w+", self.function_source())) & set(_LIBRARY))
        return (
            "import tensorflow as tf\n\n"
            "from tools.fuzz.comparison import compare\n"
            + (f"from tools.fuzz.library import {', '.join(used)}\n" if used else "")
            + "from tools.fuzz.programs import Setup\n"
        )

    def __str__(self) -> str:
        return f"{self.imports()}\n\n{self.function_source()}\n\n\ncompare(program, {self.setup})\n"


def needs(steps: tuple[Step, ...], results: Iterable[str]) -> set[str]:
    """The registers whose first values matter."""
    live = set(results)
    for step in reversed(steps):
        live = live - {step.result} | step.reads
    return live


def _registers_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r'"[^"]*"|\.\w+', "", text))) & REGISTERS


def _mapped(parameters: Iterable[str]) -> set[str]:
    return set(parameters) & set(BATCH_OF) or {"d"}


def _function(name: str, names: list[str], steps: tuple[Step, ...], result: str) -> Iterator[str]:
    yield f"def {name}({', '.join(names)}):"
    for index, step in enumerate(steps):
        calls = []
        for letter, body in zip("ab", step.bodies, strict=False):
            callee, parameters = f"body{index}{letter}", step.parameters(body)
            # The branches of a cond have to agree in type, which a variable and a tensor do not.
            returned = step.body_result.replace("t", "tf.convert_to_tensor(t)")
            yield from (f"    {line}" for line in _function(callee, parameters, body, returned))
            calls.append(_call(step, callee, parameters))
        yield from (f"    {line}" for line in step.text.format(*calls).split("; "))
    yield f"    return {result}"


def _call(step: Step, callee: str, parameters: list[str]) -> str:
    if step.is_map:
        rows = sorted(_mapped(parameters))
        arguments = (f"row[{rows.index(name)}]" if name in rows else name for name in parameters)
        batches = ", ".join(BATCH_OF[name] for name in rows)
        return f"lambda row: {callee}({', '.join(arguments)}), [{batches}]"
    if step.text.endswith("= {0}"):
        callee = f"tf.function({callee}, autograph=False)"
    return f"{callee}({', '.join(parameters)})"


def draw(seed: int) -> Program:
    rng = random.Random(seed)
    setup = _draw_setup(rng)
    count, depth = _weighted(rng, _STATEMENTS), 2
    if setup.dtype in HALVES:
        results, pieces, count, depth = rng.choices("rrrbbddp"), SUMS, min(count, 2), 1
    else:
        results = rng.choices("rrrbbbsssdddppijtt", k=rng.choice([1, 1, 1, 2]))
        usual = ON_A_CPU if setup.target == "cpu" else PIECES
        pieces = UNDER_DETERMINISM if setup.deterministic else usual
    steps = _draw_steps(rng, pieces, set(results), count, REGISTERS, depth)
    return Program(steps, tuple(sorted(set(results))), setup)


def _weighted(rng: random.Random, weights: dict[_Choice, int]) -> _Choice:
    return rng.choices(list(weights), list(weights.values()))[0]


def _draw_steps(
    rng: random.Random,
    pieces: dict[str, int],
    live: set[str],
    count: int,
    allowed: frozenset[str],
    depth: int,
) -> tuple[Step, ...]:
    """From the last to the first, so that each step computes something that is used."""
    steps: list[Step] = []
    assignable = {piece[0] for piece in pieces}
    while len(steps) < count and (wanted := sorted(live & assignable)):
        step = _draw_step(rng, pieces, rng.choice(wanted), allowed, depth)
        if step.reads <= allowed:
            steps.insert(0, step)
            live = live - {step.result} | step.reads
    return tuple(steps)


def _draw_step(
    rng: random.Random, pieces: dict[str, int], result: str, allowed: frozenset[str], depth: int
) -> Step:
    def body(of: str = result, among: frozenset[str] = allowed, most: int = 2) -> tuple[Step, ...]:
        return _draw_steps(rng, pieces, {of}, rng.randint(1, most), among, depth - 1)

    chance = rng.random() if depth else 1
    if chance < 0.03:
        return Step(f"{result} = {{0}}", (body(),))
    if chance < 0.06:
        condition = rng.choice(CONDITIONS)
        text = f"{result} = tf.cond({condition}, lambda: {{0}}, lambda: {{1}})"
        return Step(text, (body(), body(most=1)))
    if chance < 0.08:
        start = result.replace("t", "tf.convert_to_tensor(t)")
        text = (
            f"{result} = tf.while_loop(lambda n, _: n < 2, lambda n, {result}: (n + 1, {{0}}), "
            f'(0, {start}), (tf.TensorShape([]), spec_of("{result}", w.dtype)))[1]'
        )
        return Step(text, (body(),))
    if chance < 0.28 and result in "rbi":
        text = f'{result} = tf.map_fn({{0}}, fn_output_signature=row_spec_of("{result}", w.dtype))'
        text += "; r = with_width(r)" if result == "r" else ""
        pieces = pieces if pieces is SUMS else pieces | IN_A_MAP
        return Step(text, (body(Step(text).body_result, ROW_REGISTERS, most=3),))
    fitting = {piece: weight for piece, weight in pieces.items() if piece[0] == result}
    return Step(_chosen(rng, _weighted(rng, fitting)))


def _chosen(rng: random.Random, piece: str) -> str:
    choices: list[str] = []

    def choose(match: re.Match[str]) -> str:
        choices.append(rng.choice(match[1].split("|")) if match[1] else choices[-1])
        return choices[-1]

    return re.sub(r"\{([^}]*)\}", choose, piece)


def _draw_setup(rng: random.Random) -> Setup:
    target, tapes = _weighted(rng, TARGETS), _weighted(rng, TAPES)
    static = rng.random() < 0.2
    usual = tuple(rng.randint(1, 5) for _ in range(rng.randint(2, 4)))
    uneven = tuple(rng.choice([0, 0, 1, 2, 3, 11]) for _ in range(rng.randint(1, 9)))
    batches = (usual, uneven, rng.choice([(), (), (0, 0), (1,), (1, 1)]))
    route = _weighted(rng, ROUTES)
    setup = Setup(
        target=target,
        route=route,
        jit_compile=(target, route) == ("xla", "decorator") and rng.random() < 0.5,
        tapes=tapes,
        trains=tapes == ("inside",) and rng.random() < 0.4,
        dtype=_weighted(rng, DTYPES),
        static=static,
        strategy="custom" if target == "cpu" and rng.random() < 0.3 else "rewrite",
        validate=rng.random() < 0.2,
        deterministic=rng.random() < 0.15,
        # XLA compiles for each batch, and that is most of its cost.
        batches=tuple(rng.sample(batches, 1 if static else 2 if target == "xla" else 3)),
    )
    if setup.dtype not in HALVES:
        return setup
    # Gradients hold most of the sums. A second one, or an update, would subtract or overflow.
    tapes = tapes[:1] or rng.choice([(), ("inside",), ("inside",), ("outside",)])
    long = tuple(rng.sample([HALVES[setup.dtype], 3, 1], 3))
    return replace(setup, positive=True, tapes=tapes, trains=False, batches=(long,))
