"""Parses the command line and runs a command. TensorFlow is imported only once it is needed."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphfix
from graphfix.cli import custom_ops, reports, run, terminal, trace, verify
from graphfix.engine.options import STRATEGIES, Options
from graphfix.report.findings import printable

DONE, PROBLEMS, BAD_INPUT = 0, 1, 2
_LONGEST_COMPLAINT = 800
_SIGNALLED = 128  # Plus the signal's number, as a shell reports it.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A graph's names need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not arguments.debug:
            terminal.import_tensorflow()
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except graphfix.StrictError as error:
        reports.present(error.report, arguments)
        _complain(str(error))
        return PROBLEMS
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes stdout once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + 13
    except (Exception, KeyboardInterrupt) as error:
        if arguments.debug:
            traceback.print_exc()
        _complain(_cause(error, arguments))
        return _SIGNALLED + signal.SIGINT if isinstance(error, KeyboardInterrupt) else BAD_INPUT
    return status


def _cause(error: BaseException, arguments: argparse.Namespace) -> str:
    if isinstance(error, graphfix.GraphfixError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    subject = f"{arguments.model}: " if "model" in arguments else ""
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{subject}unexpected {type(error).__name__}: {first_line} (--debug shows where)"


def _complain(text: str) -> None:
    if len(text) > _LONGEST_COMPLAINT:  # A name in a damaged graph can be megabytes long.
        text = f"{text[: _LONGEST_COMPLAINT // 2]} ... {text[-_LONGEST_COMPLAINT // 2 :]}"
    print(f"graphfix: {printable(text)}", file=sys.stderr)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that `kill` removes what was staged, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


@_unwinding_on_sigterm()
def _rewrite(arguments: argparse.Namespace) -> int:
    from graphfix.frontends.api import FileRewrite

    options = _options(arguments)
    where = arguments.model, arguments.output, arguments.force, arguments.in_place
    with terminal.spinner("starting"):
        rewrite = FileRewrite(*where, options)
    reports.check_options(arguments, None if arguments.in_place else rewrite.destination)
    verify.prepare(arguments)
    chosen: Options | None = rewrite.options
    tuning = None
    if arguments.tune:
        from graphfix.cli import tune

        with terminal.spinner("tuning", bar=True):
            chosen, tuning = tune.choose(arguments, rewrite.options)
    if chosen is not None and (status := verify.before_rewrite(arguments, vars(chosen))):
        return status
    with terminal.spinner("starting"):
        report = rewrite.run_with(chosen)
    report.tuning = tuning
    reports.present(report, arguments)
    if not arguments.json:
        print(f"\nwrote {printable(str(rewrite.destination))}")
    return DONE


def _check(arguments: argparse.Namespace) -> int:
    if arguments.signature is not None and arguments.inputs is None:
        raise graphfix.InputError("--signature needs --inputs")
    reports.check_options(arguments)
    with terminal.spinner("starting"):
        given = {"inputs": arguments.inputs, "signature": arguments.signature}
        report = graphfix.check(arguments.model, **given, **_options(arguments))
    reports.present(report, arguments)
    return PROBLEMS if report.problems else DONE


def _verify(arguments: argparse.Namespace) -> int:
    return verify.run(arguments, _options(arguments))


def _rules(arguments: argparse.Namespace) -> int:
    from graphfix.engine.coverage import coverage

    print(coverage(), end="")
    return DONE


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Also loads the op libraries and registers the substitutes, which options cannot name."""
    strategy = arguments.strategy or ("custom" if arguments.substitute else "rewrite")
    if arguments.substitute and strategy != "custom":
        raise graphfix.InputError(f"--substitute needs --strategy custom, not {strategy}")
    custom_ops.register(arguments.op_library, arguments.substitute)
    names = """only skip strict validate deterministic lazy_updates outputs buckets chains
        memory_budget plain_signatures""".split()
    given = {name: getattr(arguments, name) for name in names}
    # What is timed here is meant for a machine like this one.
    default = "auto" if vars(arguments).get("tune") else "gpu"
    target = default if arguments.target is None else arguments.target
    return {"target": target, "strategy": strategy, **given}


class _Version(argparse.Action):
    """Reads the package's metadata only when asked to, which keeps `--help` quick."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print(f"graphfix {metadata.version('graphfix')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphfix", description=graphfix.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    rewrite = commands.add_parser("rewrite", help="write a rewritten copy of a model")
    rewrite.set_defaults(command=_rewrite)
    _add_model_options(rewrite)
    where = rewrite.add_mutually_exclusive_group().add_argument
    where("-o", "--output", metavar="OUT", help="default: model.fixed.pb, model.fixed/")
    where("--in-place", action="store_true", help="replace the graph in MODEL itself")
    rewrite.add_argument("--force", action="store_true", help="replace OUT if it is a model")
    rewrite.add_argument(
        "--tune", action="store_true", help="time several forms on --inputs, and write the fastest"
    )
    verify.add_to_rewrite(rewrite)

    check = commands.add_parser("check", help="report what rewrite would do; exit 1 on problems")
    check.set_defaults(command=_check)
    _add_model_options(check)
    check.add_argument("--inputs", type=Path, metavar="FILE.npz", help="profile a step on these")
    check.add_argument("--signature", metavar="NAME", help="default: the one that they fit best")

    compare = commands.add_parser("verify", help="run two models; exit 1 if their results differ")
    compare.set_defaults(command=_verify)
    _add_model_options(compare)
    verify.add_arguments(compare)

    trace.add_arguments(commands.add_parser("trace", help="run a model, and watch its tensors"))

    rules = commands.add_parser("rules", help="print the rules, and where each target needs them")
    rules.set_defaults(command=_rules)

    build = commands.add_parser("build-ops", help="compile the shipped custom ops; print the path")
    build.set_defaults(command=custom_ops.build)
    build.add_argument("-o", "--output", metavar="OUT", help="also copy the library here")
    build.add_argument(
        "--self-test", action="store_true", help="run the CUDA kernels' self-test instead"
    )

    run.add_command(commands)

    debug: dict[str, Any] = {"action": "store_true", "help": "show tracebacks and TensorFlow's log"}
    parser.add_argument("--debug", **debug)
    for command in commands.choices.values():
        command.add_argument("--debug", default=argparse.SUPPRESS, **debug)
    return parser


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "NAME,..."}
    add("model", type=Path, metavar="MODEL", help="a GraphDef, a MetaGraphDef or a SavedModel")
    add("--target", help="cpu, gpu (default), gpu@VERSION, xla, tpu, tflite, onnx or a profile")
    add(
        "--strategy", choices=STRATEGIES, help="custom: prefer custom ops; pin: change devices only"
    )
    add("--only", help="use only these rules", **names)
    add("--skip", help="do not use these rules", **names)
    add("--strict", action="store_true", help="fail if a numeric node has to stay on the host")
    add("--validate", action="store_true", help="keep the input checks that scan values")
    add("--deterministic", action="store_true", help="the model runs under op determinism")
    add(
        "--lazy-updates",
        action="store_true",
        help="update only the rows of a table that were looked up; this changes training",
    )
    add(
        "--memory-budget",
        type=float,
        default=Options.memory_budget,
        metavar="MIB",
        help="how much a map may compute for one slice of its rows",
    )
    add("--outputs", help="the tensors that are fetched from a bare GraphDef", **names)
    add(
        "--plain-signatures",
        action="store_true",
        help="add signatures that take ragged and sparse tensors as named plain ones",
    )
    add("--chains", action="store_true", help="have XLA compile only the chains that it can fuse")
    buckets = parser.add_mutually_exclusive_group().add_argument
    buckets(
        "--buckets",
        type=float,
        default=True,
        metavar="RATIO",
        help="for xla: pad open sizes to buckets that grow by this ratio",
    )
    buckets("--no-buckets", dest="buckets", action="store_false", help="for xla: pad nothing")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--op-library", type=Path, metavar="LIB.so", help="load these custom ops", **repeated)
    add(
        "--substitute",
        type=custom_ops.pair,
        metavar="STOCK=CUSTOM",
        help="put a custom op in the place of a stock one; implies --strategy custom",
        **repeated,
    )
    reports.add_options(parser)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
