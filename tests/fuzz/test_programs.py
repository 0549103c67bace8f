"""A seeded slice of the campaign, and proof that the fuzzer finds what it is meant to."""

import contextlib
import inspect
import itertools
import json
import re
import threading

import pytest
import tensorflow as tf

import graphfix
from tests.support.graphs import target_without
from tools.fuzz import __main__ as command
from tools.fuzz import library
from tools.fuzz.comparison import judge
from tools.fuzz.programs import HALVES, ROUTES, TARGETS, Program, Setup, Step, draw
from tools.fuzz.shrinking import shrink
from tools.fuzz.worker import Outcome, Worker


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("target", TARGETS)
def test_the_first_programs_of_each_kind(target, route):
    programs = (p for p in map(draw, range(5000)) if p.setup.target == target)
    rewritten = 0
    for program in itertools.islice((p for p in programs if p.setup.route == route), 10):
        outcome = judge(program)
        assert not outcome.failed, f"{outcome.detail}\n{program}"
        rewritten += bool(outcome.fired)
        if rewritten == (2 if route == "decorator" else 1):
            break
    assert rewritten


def test_programs_hold_every_kind_of_control_flow():
    sources = "".join(draw(seed).function_source() for seed in range(300))
    for call in ("tf.map_fn(", "tf.cond(", "tf.while_loop(", "tf.function(", "for_total("):
        assert call in sources


def test_a_wrong_gradient_is_found_and_shrunk():
    graphfix.rule("Softsign", name="planted")(lambda node, x: x / tf.stop_gradient(1 + tf.abs(x)))
    culprit = Step("d = tf.nn.softsign(d)")
    steps = (Step("d = d * p"), Step("d = {0}", ((culprit, Step("d = d[::-1]")),)))
    setup = Setup(target_without("Softsign"), tapes=("outside",), batches=((1, 2), (3,)))

    small = shrink(Program(steps, ("d",), setup), lambda program: judge(program).failed)
    assert (small.steps, small.setup.tapes) == ((culprit,), ("outside",))
    assert len(small.setup.batches) == 1
    with pytest.raises(AssertionError, match="Not equal"):
        exec(str(small), {})


def _planted(op, rule, statement, **setup):
    """The outcome of a statement that uses `op`, on a GPU where `rule` replaces it."""
    graphfix.rule(op, name="planted")(rule)
    outcome = judge(
        Program((Step(statement),), (statement[0],), Setup(target_without(op), **setup))
    )
    assert outcome.failed or "planted" in outcome.fired
    return outcome


def _row_by_row(x):
    return tf.math.unsorted_segment_sum(x, tf.zeros(tf.shape(x)[:1], tf.int32), 1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("stalls", [False, True])
def test_a_sum_that_stalls_is_found_and_one_that_rounds_otherwise_is_not(dtype, stalls, gpu):
    def total(node, x, axis):
        if stalls:
            return _row_by_row(x)[0]
        return tf.cast(_row_by_row(tf.cast(x, tf.float32))[0], x.dtype)

    setup = {"dtype": dtype, "positive": True, "batches": ((HALVES[dtype],),)}
    outcome = _planted("Sum", total, "p = tf.reduce_sum(d, 0)", **setup)
    assert ("is off by" in outcome.detail) == outcome.failed == stalls


def test_a_sum_that_is_more_exact_than_stocks_is_no_finding():
    def total(node, x, ids):
        return tf.cast(_row_by_row(tf.cast(x, tf.float32)), x.dtype)

    statement = "d = tf.math.segment_sum(d, tf.range(tf.shape(d)[0]) * 0)"
    setup = {"dtype": "bfloat16", "positive": True, "batches": ((9000,),)}
    assert _planted("SegmentSum", total, statement, **setup).verdict == "same"


def test_a_refusal_under_determinism_is_found_unless_it_is_the_programs_own(gpu):
    def resized(node, x):
        ones = tf.raw_ops.ResizeNearestNeighborGrad(grads=x[None, :1, :1, None] ** 0, size=[1, 1])
        return x / (ones[0, 0] + tf.abs(x))

    outcome = _planted("Softsign", resized, "d = tf.nn.softsign(d)", deterministic=True)
    assert outcome.failed and "A deterministic GPU implementation" in outcome.detail
    own = Step("d = tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=d, labels=d * d)[1]")
    assert judge(Program((own,), ("d",), Setup("gpu", deterministic=True))).verdict == "same"


@pytest.mark.parametrize("validate", [False, True])
def test_a_lost_check_is_found_under_validate(validate):
    def lenient(node, table, indices):
        return tf.gather(table, indices[:, 0] % 40)

    outcome = _planted(
        "GatherNd", lenient, "d = tf.gather_nd(t * 2, j[:, None])", validate=validate
    )
    assert ("was accepted" in outcome.detail) == outcome.failed == validate


@pytest.mark.parametrize("fault", ["__import__('os')._exit(1)", "__import__('time').sleep(600)"])
def test_a_crash_or_a_hang_is_a_finding(fault):
    with contextlib.closing(Worker("comparison", seconds_to_hang=2)) as worker:
        outcome = worker.judge(Program((Step(f"d = {fault}"),), ("d",), Setup()))
    assert (outcome.verdict, outcome.failed) == ("crashes or hangs", True)


def test_a_campaign_goes_on_from_its_log(tmp_path, monkeypatch, capsys):
    broken, tried = {draw(1)}, []

    def pretend(worker, program):
        tried.append(program)
        return Outcome("differs") if program in broken else Outcome("same", fired={"a_rule"})

    monkeypatch.setattr(Worker, "judge", pretend)
    arguments = ["programs", "--no-shrink", "--log", str(tmp_path / "log"), "--count"]
    assert command.main([*arguments, "3"]) == 1
    assert str(draw(1)) in capsys.readouterr().out

    broken.clear()
    assert command.main([*arguments, "4"]) == 0
    assert tried == [draw(seed) for seed in (0, 1, 2, 1, 3)]
    assert "4 same\n# rules that fired: 4 a_rule" in capsys.readouterr().out


def test_two_workers_share_a_campaign(tmp_path, monkeypatch):
    both = threading.Barrier(2, timeout=30)

    def pretend(worker, program):
        both.wait()
        return Outcome("same")

    monkeypatch.setattr(Worker, "judge", pretend)
    log = tmp_path / "log"
    assert command.main(["programs", "--jobs", "2", "--count", "6", "--log", str(log)]) == 0
    assert sorted(json.loads(line)["seed"] for line in log.read_text().splitlines()) == [*range(6)]


@pytest.mark.parametrize("stock_crashes", [False, True])
def test_a_crash_is_not_counted_if_stock_crashes_too(stock_crashes, monkeypatch):
    def pretend(worker, program):
        return Outcome("crashes or hangs" if program.setup.target or stock_crashes else "same")

    monkeypatch.setattr(Worker, "judge", pretend)
    assert command.main(["programs", "--no-shrink", "--count", "1"]) == (not stock_crashes)


def test_a_program_imports_all_that_it_calls():
    """Otherwise it would count as one on which stock fails."""
    helpers = {name for name, item in vars(library).items() if inspect.isfunction(item)}
    for program in map(draw, range(2000)):
        called = helpers.intersection(re.findall(r"(?<![\w.])\w+(?=\()", program.function_source()))
        assert called <= set(re.findall(r"\w+", program.imports()))
