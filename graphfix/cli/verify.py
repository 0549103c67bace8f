"""`graphfix verify`, and `graphfix rewrite --verify`."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphfix

if TYPE_CHECKING:
    from graphfix.verifier.verification import Verification

# Inputs on which the original fails are bad input, and must not pass for success.
_STATUS = {"equal": 0, "different": 1, "inconclusive": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """For a parser that has the model and the options of a rewrite."""
    parser.add_argument("rewritten", type=Path, metavar="AFTER", help="the rewritten model")
    _add_run_options(parser)


def add_to_rewrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify", action="store_true", help="run both forms, and write only if they are equal"
    )
    _add_run_options(parser)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("verification").add_argument
    add("--inputs", type=Path, metavar="FILE.npz", help="default: made up from the signature")
    add("--signature", metavar="NAME", help="default: all of a SavedModel's signatures")
    add("--time", action="store_true", help="also time the two, in turn")
    add("--tolerance", type=float, metavar="REL", help="for floats; default: by dtype")
    add("--emulate-gpu", action="store_true", help="run on the emulated GPU, and count copies")


def prepare(arguments: argparse.Namespace) -> None:
    """Call it before TensorFlow runs anything."""
    names = ("inputs", "signature", "time", "tolerance", "emulate_gpu")
    given = [name for name in names if all(vars(arguments)[name] is not x for x in (None, False))]
    if vars(arguments).get("tune"):
        if arguments.inputs is None:
            raise graphfix.InputError("--tune needs --inputs, with a batch of the usual size")
        if arguments.emulate_gpu:
            raise graphfix.InputError("--tune cannot use --emulate-gpu, whose times mean nothing")
        given = [name for name in given if name not in ("inputs", "signature")]
    if given and not vars(arguments).get("verify", True):
        raise graphfix.InputError(f"--{given[0].replace('_', '-')} needs --verify")
    if arguments.emulate_gpu:
        graphfix.emulate_gpu()


def run(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    if arguments.html is not None:
        raise graphfix.InputError(
            "--html draws the report of check or rewrite, and verify has none"
        )
    prepare(arguments)
    result = _verify(arguments, arguments.rewritten, options)
    print(result.to_json() if arguments.json else result.text(arguments.verbose))
    return _STATUS[result.verdict]


def before_rewrite(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    """With --verify, tries the rewrite in a scratch folder. Only 0 lets it go ahead.

    The same input gives the same bytes, so what is then written is what was verified.
    """
    if not arguments.verify:
        return 0
    with tempfile.TemporaryDirectory(prefix="graphfix-") as scratch:
        trial = Path(scratch, "model")
        graphfix.rewrite_file(arguments.model, trial, **options)
        result = _verify(arguments, trial, options)
    ending = "\n" if result else "\n\nnothing was written"
    print(
        result.text(arguments.verbose) + ending, file=sys.stderr if arguments.json else sys.stdout
    )
    return _STATUS[result.verdict]


def _verify(arguments: argparse.Namespace, after: Path, options: dict[str, Any]) -> Verification:
    from graphfix.verifier.verify import verify

    settings = {name: getattr(arguments, name) for name in ("signature", "time", "tolerance")}
    return verify(arguments.model, after, arguments.inputs, **settings, **options)
