"""Opens what the user passes to `verify` and `trace`: programs, and inputs for them."""

from __future__ import annotations

import inspect
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf_private
from graphfix.analysis.provenance import saved_debug_info
from graphfix.errors import InputError, suggestion
from graphfix.frontends.files import models
from graphfix.runners.programs import FAILURES, FunctionProgram, Inputs, Program, cause_of
from graphfix.runners.sessions import GraphProgram


def is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def open_programs(
    source: Any, outputs: Sequence[str] | None, signature: str | None, every_version: bool = False
) -> dict[str, Program]:
    """A SavedModel's signatures by name, or the one program of anything else, under "".

    Of a serving folder it opens the newest version, or every one, under names like "2/serve".
    """
    if is_path(source):
        model = models.read_model(Path(source))
        source = model.proto
        if isinstance(source, _tf_private.SavedModel):
            _refuse("outputs", outputs, "a GraphDef")
            versions = model.files if every_version else model.files[-1:]
            return {
                f"{file.path.parent.name}/{name}" if len(versions) > 1 else name: program
                for file in versions
                for name, program in _signatures(file, signature).items()
            }
    _refuse("signature", signature, "a SavedModel")
    if isinstance(source, tf.compat.v1.MetaGraphDef):
        source = source.graph_def
    if isinstance(source, tf.compat.v1.GraphDef):
        return {"": GraphProgram(source, outputs)}
    _refuse("outputs", outputs, "a GraphDef")
    if isinstance(source, (_tf_private.Function, _tf_private.ConcreteFunction)):
        return {"": FunctionProgram(source)}
    if not callable(source):
        raise TypeError(f"expected a function, a GraphDef or a path, not {type(source).__name__}")
    return {"": FunctionProgram(tf.function(source))}


def _refuse(option: str, value: Any, meant_for: str) -> None:
    if value is not None:
        raise InputError(f"`{option}` is only for {meant_for}")


def _signatures(file: models.GraphFile, wanted: str | None) -> dict[str, Program]:
    folder, proto = file.path.parent, file.parsed.proto
    tag_sets = [list(graph.meta_info_def.tags) for graph in proto.meta_graphs]
    try:
        model = tf.saved_model.load(
            str(folder), ["serve"] if ["serve"] in tag_sets else tag_sets[0]
        )
    except (*FAILURES, OSError, RuntimeError) as error:
        raise InputError(f"TensorFlow cannot load {folder}: {cause_of(error)}") from error
    names = sorted(model.signatures)
    if not names:
        raise InputError(f"{folder} has no signature to run")
    if wanted is not None and wanted not in names:
        raise InputError(f"{folder} has no signature {wanted!r}; it has {', '.join(names)}")
    chosen = names if wanted is None else [wanted]
    info = saved_debug_info(folder)
    return {name: FunctionProgram(model.signatures[name], model, info) for name in chosen}


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise ValueError("it is not an .npz file")
            with np.load(stream, allow_pickle=False) as archive:
                return dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the inputs in {path}: {reason}") from error


def bind(program: Program, given: Any) -> Inputs:
    """A tuple or list holds positional arguments, and a mapping named ones."""
    stated = program.signature()
    if isinstance(given, Mapping):
        if isinstance(program, GraphProgram) or (stated and stated.kwargs and not stated.args):
            return _by_name(program, given)
        given = _as_arguments(program, given)
    elif isinstance(program, GraphProgram):
        raise InputError("the inputs of a GraphDef go by name: pass a dict or an .npz file")
    else:
        given = Inputs(tuple(given) if isinstance(given, (tuple, list)) else (given,))
    specs = stated.args if stated else ()
    args = [_tensors(arg, specs[i] if i < len(specs) else None) for i, arg in enumerate(given.args)]
    return Inputs(tuple(args), {name: _tensors(arg) for name, arg in given.kwargs.items()})


def bind_fitting(programs: Mapping[str, Program], given: Any) -> dict[str, Inputs]:
    """`bind` for each program that the inputs fit. Raises if they fit none."""
    bound, misfits = {}, []
    for name, program in programs.items():
        try:
            bound[name] = bind(program, given)
        except InputError as error:
            misfits.append(error)
    if not bound:
        raise misfits[0]
    return bound


def _by_name(program: Program, given: Mapping[str, Any]) -> Inputs:
    specs = (program.signature() or Inputs()).kwargs
    arrays = {name.removesuffix(":0"): array for name, array in given.items()}
    # A signature's `tokens.values` is the keyword `tokens_values`.
    keywords = {getattr(spec, "name", None): name for name, spec in specs.items()}
    arrays = {keywords.get(name, name): array for name, array in arrays.items()}
    for name in sorted(specs):
        if name not in arrays:
            hint = suggestion(name, arrays.keys() - specs.keys()).replace("did you mean", "is it")
            raise InputError(f"the inputs lack {name!r}{hint}")
    # Any tensor of a graph may be fed. One file may serve signatures that take different inputs.
    extra = arrays if isinstance(program, GraphProgram) else {}
    bound = {name: _tensors(arrays[name], spec, name) for name, spec in specs.items()}
    return Inputs((), {**extra, **bound})


def _as_arguments(program: Any, given: Mapping[str, Any]) -> Inputs:
    """The mapping's items by name, or the mapping itself if that is what the function takes."""
    function = program.function
    is_concrete = isinstance(function, _tf_private.ConcreteFunction)
    parameters = function.function_type if is_concrete else inspect.signature(function)
    try:
        bound = parameters.bind(**given)
    except TypeError as error:
        stated = program.signature()
        if len(parameters.parameters) == 1 and (not stated or isinstance(stated.args[0], Mapping)):
            return Inputs((given,))
        raise InputError(f"the inputs do not fit the function: {error}") from error
    return Inputs(bound.args, bound.kwargs)


def _tensors(value: Any, spec: Any = None, name: str = "") -> Any:
    """Arrays become tensors here, where a tape can watch them."""
    if not isinstance(spec, tf.TensorSpec) or isinstance(value, tf.Variable):
        arrays = np.ndarray, np.generic
        return tf.nest.map_structure(
            lambda x: tf.constant(x) if isinstance(x, arrays) else x, value
        )
    try:
        tensor = tf.convert_to_tensor(value, spec.dtype)
        spec.shape.assert_is_compatible_with(tensor.shape)
    except (TypeError, ValueError) as error:
        wanted = f"{spec.dtype.name} of shape {spec.shape}"
        message = f"the input {name or spec.name or ''} has to be {wanted}: {cause_of(error)}"
        raise InputError(message) from error
    return tensor
