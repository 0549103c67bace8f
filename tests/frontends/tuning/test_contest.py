"""How times become a winner."""

import itertools
import random

import pytest
import tensorflow as tf

from graphfix.engine.options import Options
from graphfix.frontends.tuning import contest
from graphfix.frontends.tuning.forms import candidates


def play(sizes=(1000,), **costs):
    """Each cost is a function of the batch's size and of the form's own turn."""
    forms = candidates(Options(target="cpu"))
    game, turns = contest.Contest(forms), {form: itertools.count() for form in forms}
    for form in (form for form in forms if form.name not in costs):
        game.drop(form, "it is not in this test")
    for size in itertools.cycle(sizes):
        if game.winner:
            return game.summary()
        form = game.next()
        game.record(form, costs[form.name](size, next(turns[form])), size)


def steady(seconds):
    return lambda size, turn: seconds


def test_close_forms_use_all_rounds_and_a_hopeless_one_leaves_early():
    found = play(rewrite=steady(1.2), stock=steady(9), xla=steady(1.1), chains=steady(1))
    assert found.winner == "chains"
    assert {t.form: (t.calls, t.seconds) for t in found.trials} == {
        "rewrite": (24, pytest.approx(1.2)),
        "stock": (8, 9),
        "xla": (24, pytest.approx(1.1)),
        "chains": (24, 1),
    }


def test_the_default_form_wins_a_tie():
    assert play(rewrite=steady(1), xla=steady(0.99)).winner == "rewrite"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("overhead", [0, 300])
def test_batches_of_very_different_sizes_do_not_hide_a_gain(seed, overhead):
    generator = random.Random(seed)
    sizes = [int(10 ** generator.uniform(2, 4)) for _ in range(100)]
    costs = {"rewrite": lambda n, _: overhead + n, "xla": lambda n, _: 0.75 * (overhead + n)}
    assert play(sizes, **costs).winner == "xla"


@pytest.mark.parametrize(
    ("compiles", "winner"),
    [({0, 1, 2, 4, 6, 15}, "xla"), (range(0, 100, 3), "rewrite"), (range(100), "rewrite")],
    ids=["a few buckets", "every third call", "every call"],
)
def test_compiling_counts_against_a_form_if_it_goes_on(compiles, winner):
    found = play(rewrite=steady(2), xla=lambda _, turn: 100 if turn in compiles else 1)
    assert found.winner == winner


def test_the_clock_is_read_only_when_the_device_is_idle(monkeypatch):
    events = []
    monkeypatch.setattr(tf.test.experimental, "sync_devices", lambda: events.append("wait"))
    monkeypatch.setattr(contest, "clock", lambda: events.append("clock") or len(events))
    assert contest.timed(lambda: events.append("call") or "result") == ("result", 3)
    assert events == ["wait", "clock", "call", "wait", "clock"]
