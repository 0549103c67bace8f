"""From the value of the `target` option to a Target."""

from __future__ import annotations

import os
from pathlib import Path

import tensorflow as tf

from graphfix import _tf_private
from graphfix.errors import InputError
from graphfix.targets.converter import ConverterTarget, converter_names
from graphfix.targets.gpu import InstalledGpu
from graphfix.targets.profile import read_profile, shipped_profile, shipped_profiles
from graphfix.targets.target import KernelTarget, Target
from graphfix.targets.tpu import TpuTarget
from graphfix.targets.xla import XlaTarget


def resolve_target(
    name: str | os.PathLike[str], jit_compile: bool = False, deterministic: bool = False
) -> Target:
    target = _named(os.fspath(name), jit_compile)
    target.deterministic = deterministic or _tf_private.is_op_determinism_enabled()
    return target


def _named(name: str, jit_compile: bool) -> Target:
    if name == "auto" and jit_compile:
        name = "xla"
    elif name == "auto":
        name = "gpu" if tf.config.get_visible_devices("GPU") else "cpu"
    if name == "cpu":
        return Target("cpu", "cpu")
    if name == "gpu":
        return InstalledGpu()
    if name == "xla":
        return XlaTarget()
    if name == "tpu":
        return TpuTarget()
    if name in converter_names():
        return ConverterTarget(name)
    if name in shipped_profiles():
        return KernelTarget(name, "gpu", shipped_profile(name))
    if Path(name).is_file():
        return KernelTarget(Path(name).stem, "gpu", read_profile(Path(name)))
    known = ", ".join(["cpu", "gpu", "xla", "tpu", *shipped_profiles(), *converter_names()])
    raise InputError(f"unknown target {name!r}: use one of {known}, or a profile file")
