"""The options that every entry point shares. Importing this does not import TensorFlow."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphfix.errors import InputError, suggestion

STRATEGIES = ("rewrite", "custom", "pin")


@dataclass(frozen=True)
class Options:
    target: str | os.PathLike[str] = "gpu"
    strategy: str = "rewrite"
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    strict: bool = False
    validate: bool = False
    outputs: tuple[str, ...] | None = None
    buckets: bool | float = True  # Or the ratio between one bucket and the next.
    chains: bool = False  # Have XLA compile the chains of ops that it can fuse, and nothing else.
    sparse_outputs: bool = False
    deterministic: bool = False  # Also true while `enable_op_determinism()` is in force.
    lazy_updates: bool = False
    memory_budget: float = 128  # MiB, for what a map computes for one slice of its rows.
    plain_signatures: bool = False  # Add a twin of each saved signature that has a composite.

    def for_a_function(self) -> Options:
        """Itself, unless it has an option that only a stored graph can use."""
        if self.outputs is not None:
            raise InputError(
                "`outputs` is for a GraphDef; a function's outputs are what it returns"
            )
        if self.plain_signatures:
            raise InputError("`plain_signatures` is for a SavedModel; a function has no signatures")
        return self

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """Checks keyword arguments. A list of names may also be one name, or None."""
        known = [field.name for field in dataclasses.fields(cls)]
        if "tune" in given:
            raise InputError(
                "tuning needs real calls: pass `tune` to optimize or optimize_model, or run "
                "graphfix rewrite --tune"
            )
        for name in given:
            if name not in known:
                raise TypeError(f"unknown option {name!r}{suggestion(name, known)}")
        values = dict(given)
        for name in ("only", "skip", "outputs"):
            names = values.pop(name, None)
            if names is not None:
                values[name] = (names,) if isinstance(names, str) else tuple(names)
        options = cls(**values)
        if not isinstance(options.target, (str, os.PathLike)):
            raise InputError(f"the target is a name or a path, not {options.target!r}")
        if options.strategy not in STRATEGIES:
            choices = ", ".join(STRATEGIES)
            raise InputError(f"unknown strategy {options.strategy!r}: use one of {choices}")
        is_ratio = isinstance(options.buckets, (int, float)) and 1 < options.buckets < math.inf
        if not isinstance(options.buckets, bool) and not is_ratio:
            raise InputError(f"buckets is True, False or a ratio above 1, not {options.buckets!r}")
        budget = options.memory_budget
        if isinstance(budget, bool) or not (
            isinstance(budget, (int, float)) and 0 < budget < math.inf
        ):
            raise InputError(f"memory_budget is a number of MiB above 0, not {budget!r}")
        return options
