"""Hands out turns to the forms of a program, and finds the fastest from their times."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from graphfix.engine.options import Options
from graphfix.frontends.tuning.forms import Form
from graphfix.report.measures import Trial, Tuning
from graphfix.report.report import Report

_Result = TypeVar("_Result")

ROUNDS = 24  # Each form has a turn in each, so that four forms need 96 calls.
_SAFE_ROUNDS = 8  # No form leaves in these, in which it may still be compiling.
_HOPELESS = 1.5  # Then one leaves whose best turn takes this many times the leader's usual one.
_MARGIN = 1.03  # The default form keeps its place against less than this.
_OTHER_SIZE = 1.2  # Closer sizes say more of noise than of how time grows.

clock: Callable[[], float] = time.perf_counter


class _Turn(NamedTuple):
    seconds: float
    size: int


def timed(call: Callable[[], _Result]) -> tuple[_Result, float]:
    """A device's queue may hold earlier work at the start, and holds this call's at its return."""
    tf.test.experimental.sync_devices()
    start = clock()
    result = call()
    tf.test.experimental.sync_devices()
    return result, max(clock() - start, 1e-9)


class Contest:
    def __init__(self, forms: Sequence[Form]) -> None:
        """The first form is the default, which is never dropped."""
        self._forms = list(forms)
        self._turns: dict[Form, list[_Turn]] = {form: [] for form in forms}
        self._dropped: dict[Form, str] = {}
        self._running = list(forms)
        self._round: list[Form] = []
        self._rounds = 0
        # In a fixed order, a form would meet the same batches of a short cycle every time.
        self._order = random.Random(0)
        self.winner: Form | None = None

    @property
    def progress(self) -> float:
        return 1.0 if self.winner else self._rounds / ROUNDS

    def next(self) -> Form:
        """Whose turn it is. It stays so until that form is recorded or dropped."""
        if not self._round:
            self._round = self._order.sample(self._running, len(self._running))
        return self.winner or self._round[0]

    def record(self, form: Form, seconds: float, size: int = 1) -> None:
        self._turns[form].append(_Turn(seconds, max(size, 1)))
        self._round.remove(form)
        if not self._round:
            self._end_round()

    def drop(self, form: Form, reason: str) -> None:
        self._dropped[form] = reason
        self._running = [other for other in self._running if other != form] or self._forms[:1]
        if form in self._round:
            self._round.remove(form)
            if not self._round:
                self._end_round()
        if len(self._running) == 1:
            self.winner = self._running[0]

    def summary(self) -> Tuning:
        times = self._times()
        trials = (
            Trial(
                form.name,
                None if form.options is None else _stated(form.options),
                form.jit_compile,
                len(self._turns[form]),
                _usual(times[form]) if times[form] else None,
                self._dropped.get(form),
            )
            for form in self._forms
        )
        return Tuning(tuple(trials), self.winner.name if self.winner else None)

    def _end_round(self) -> None:
        self._rounds += 1
        if self._rounds < _SAFE_ROUNDS:
            return
        times, default = self._times(), self._forms[0]
        scores = {f: _usual(times[f]) / (_MARGIN if f == default else 1) for f in self._running}
        leader = min(scores, key=scores.__getitem__)
        self._running = [f for f in scores if min(times[f]) < _HOPELESS * scores[leader]]
        if self._rounds >= ROUNDS or len(self._running) == 1:
            self.winner = leader

    def _times(self) -> dict[Form, list[float]]:
        """What each turn but a form's first would have taken on a batch of the usual size."""
        warm = {form: turns[1:] for form, turns in self._turns.items()}
        usual = statistics.median([turn.size for turns in warm.values() for turn in turns] or [1])
        # Time grows as size ** power: 0 if a call is all overhead, 2 for pairs of its items.
        slopes = [
            math.log(a.seconds / b.seconds) / math.log(a.size / b.size)
            for turns in warm.values()
            for a, b in itertools.permutations(turns, 2)
            if a.size > _OTHER_SIZE * b.size
        ]
        power = min(max(statistics.median(slopes or [0]), 0), 2)
        return {
            form: [turn.seconds * (usual / turn.size) ** power for turn in turns]
            for form, turns in warm.items()
        }


def _usual(times: Sequence[float]) -> float:
    """A mean, since a median would hide a form that compiles again on every third call.

    The first third and the worst eighth are left out: compiling for a few buckets comes to an end.
    """
    late = sorted(times[len(times) // 3 :])
    return statistics.fmean(late[: max(len(late) - math.ceil(len(late) / 8), 1)])


def _stated(options: Options) -> dict[str, str | bool]:
    """The options in which forms differ. The user's others stay as they are."""
    return {"target": str(options.target), **({"chains": True} if options.chains else {})}


def concluded(own: Report | None, default: Report, tuning: Tuning) -> Report:
    """The winner's report. Stock has none, so it says what the default form would have done."""
    report = own or dataclasses.replace(default, applied=False)
    return dataclasses.replace(report, tuning=tuning)
