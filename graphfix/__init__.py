"""Rewrites TensorFlow graphs so that ragged and sparse code runs on any accelerator."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphfix.errors import GraphfixError, InputError, SetupError, StrictError
from graphfix.report.findings import Finding
from graphfix.report.report import Report

if TYPE_CHECKING:
    from graphfix.custom_ops.substitutes import load_ops as load_ops
    from graphfix.custom_ops.substitutes import substitute as substitute
    from graphfix.emulator.device import emulate_gpu as emulate_gpu
    from graphfix.engine.registry import rule as rule
    from graphfix.frontends.api import rewrite as rewrite
    from graphfix.frontends.api import rewrite_file as rewrite_file
    from graphfix.frontends.files.export import export_hook as export_hook
    from graphfix.frontends.files.export import save as save
    from graphfix.frontends.tracing.decorator import optimize as optimize
    from graphfix.frontends.tracing.densification import (
        DensificationWarning as DensificationWarning,
    )
    from graphfix.frontends.tracing.densification import allow_dense as allow_dense
    from graphfix.frontends.tracing.keras_models import optimize_model as optimize_model
    from graphfix.profiler.check import check as check
    from graphfix.tracer.trace import trace as trace
    from graphfix.verifier.verify import verify as verify

# These import TensorFlow, which takes seconds that `graphfix --help` should not.
_LAZY = {
    "DensificationWarning": "frontends.tracing.densification",
    "allow_dense": "frontends.tracing.densification",
    "check": "profiler.check",
    "emulate_gpu": "emulator.device",
    "export_hook": "frontends.files.export",
    "load_ops": "custom_ops.substitutes",
    "optimize": "frontends.tracing.decorator",
    "optimize_model": "frontends.tracing.keras_models",
    "rewrite": "frontends.api",
    "rewrite_file": "frontends.api",
    "rule": "engine.registry",
    "save": "frontends.files.export",
    "substitute": "custom_ops.substitutes",
    "trace": "tracer.trace",
    "verify": "verifier.verify",
}

__all__ = ["Finding", "GraphfixError", "InputError", "Report", "SetupError", "StrictError"]
__all__ += list(_LAZY)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'graphfix' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphfix.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
