"""`check`, `rewrite` and `rewrite_file`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.driver import Driver
from graphfix.engine.options import Options
from graphfix.errors import InputError
from graphfix.frontends.files import destinations, models, writing
from graphfix.frontends.files.graph_defs import rewrite_graph_def
from graphfix.frontends.tracing import concrete
from graphfix.frontends.tracing.rehearsal import rehearse
from graphfix.report.report import Report


@dataclass(frozen=True)
class Rewritten:
    graph: Any  # A GraphDef or a ConcreteFunction, as was given.
    report: Report


def rewrite(graph: Any, target: str | os.PathLike[str] = "gpu", **options: Any) -> Rewritten:
    """Rewrites a GraphDef or a ConcreteFunction. The one that was given is not changed."""
    options["target"] = target
    if isinstance(graph, tf.compat.v1.GraphDef):
        driver = Driver(Options.parse(options))
        result = rewrite_graph_def(graph, driver)
    elif isinstance(graph, _tf_private.ConcreteFunction):
        driver = Driver(Options.parse(options).for_a_function(), concrete.compiles(graph))
        result = concrete.transformed(graph, driver.run)
    else:
        raise TypeError(
            f"rewrite takes a GraphDef or a ConcreteFunction, not {type(graph).__name__}; use "
            "graphfix.optimize for a function, and graphfix.rewrite_file for a path"
        )
    driver.enforce_strict()
    return Rewritten(result, driver.report)


def rewrite_file(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str] | None = None,
    target: str | os.PathLike[str] = "gpu",
    *,
    force: bool = False,
    in_place: bool = False,
    **options: Any,
) -> Report:
    """Writes a rewritten copy of a graph's file, a SavedModel or a folder of versions to `dst`.

    `dst` defaults to model.fixed.pb or model.fixed/, and is replaced only under `force`, and only
    if it is wholly one model. With `in_place` the graph in `src` itself is replaced.
    """
    options["target"] = target
    return FileRewrite(src, dst, force, in_place, options).run()


class FileRewrite:
    """`rewrite_file` in two steps: making one checks the destination, and `run` writes to it."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        destination: str | os.PathLike[str] | None,
        force: bool,
        in_place: bool,
        options: dict[str, Any],
    ) -> None:
        if in_place and destination is not None:
            raise InputError("give a destination or `in_place`, not both")
        self.options, self._force, self._in_place = Options.parse(options), force, in_place
        self._model = models.read_model(Path(source))
        self.destination = self._model.path
        if not in_place:
            self.destination = destinations.for_model(self._model, destination)
            destinations.check(self._model, self.destination, force)

    def run(self) -> Report:
        return self.run_with(self.options)

    def run_with(self, options: Options | None) -> Report:
        """Without options the model is written as it is, and the report is that of `check`."""
        driver = Driver(options or self.options)
        (self._model if options else models.read_model(self._model.path)).rewrite(driver)
        driver.enforce_strict()
        driver.report.applied = options is not None
        if self._in_place:
            writing.write_in_place(self._model)
        else:
            driver.report.notes += writing.write_copy(self._model, self.destination, self._force)
        return driver.report


def check(source: Any, inputs: Any, options: dict[str, Any]) -> Report:
    """The findings of a rewrite that is thrown away. `inputs` are for tracing a function."""
    is_concrete = isinstance(source, _tf_private.ConcreteFunction)
    if callable(source) and not is_concrete:
        driver = rehearse(source, inputs, Options.parse(options).for_a_function())
    elif is_concrete:
        driver = Driver(Options.parse(options).for_a_function(), concrete.compiles(source))
        driver.run(concrete.read_concrete(source)[0])
    elif isinstance(source, tf.compat.v1.GraphDef):
        driver = Driver(Options.parse(options))
        rewrite_graph_def(source, driver)
    elif isinstance(source, (str, os.PathLike)):
        driver = Driver(Options.parse(options))
        models.read_model(Path(source)).rewrite(driver)
    else:
        kind = type(source).__name__
        raise TypeError(f"check takes a path, a GraphDef or a tf.function, not {kind}")
    driver.report.applied = False
    return driver.report
