"""Where in the user's code a node came from."""

from __future__ import annotations

import enum
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError

from graphfix.analysis.shapes import traced_op
from graphfix.ir.graph import Graph, Node

_PACKAGE = Path(__file__).parent.parent
_OWN_CODE = tuple(f"{folder}{os.sep}" for folder in (_PACKAGE, _PACKAGE.parent / "passes"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# A file's debug info has the paths of the machine that wrote it.
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_FRAMEWORKS = ("graphfix", "keras", "tensorflow", "tensorflow_core", "tf_keras")
_NOT_USERS = re.compile(r"^<(embedded|frozen)|__autograph_generated_file|/lib/python3\.\d+/")
_IMPORTERS = re.compile(r"/tensorflow/python/framework/(importer|function_def_to_graph)\.py$")
_NUMBERED = re.compile(r"^__inference_(.*)_\d+$")

_TAPED = re.compile(r"^(.*/)?gradient_tape/(.+)/[^/]+$")  # The scope is the forward op's.
# Keras opens one name scope in each of these files' `__call__`.
_LAYER_FILES = re.compile(r"keras[/\\].*[/\\](base_layer|layer|losses|loss)\.py$")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Place(NamedTuple):
    source: str | None = None  # "file:line" in the user's own code.
    layer: str | None = None  # The Keras layers that lead to the node, as in "model/dense".
    library_source: str | None = None  # "file:line" in another installed library.


def users_node(node: Node) -> Node:
    """The node of the input graph that this one stands for."""
    while node.origin is not None:
        node = node.origin
    return node


def source_line(node: Node) -> str | None:
    return place_of(node).source


def place_of(node: Node) -> Place:
    """A gradient's place is that of what it differentiates, not that of `tape.gradient`."""
    node = users_node(node)
    frames, scopes = frames_of(node), node.name.split("/")[:-1]
    taped = _TAPED.match(node.name) if frames else None
    if taped and _lines(forward := _frames_of_scope(node.graph, taped[2])).source:
        frames, scopes = forward, taped[2].split("/")
    depth = sum(f.function == "__call__" and bool(_LAYER_FILES.search(f.file)) for f in frames)
    return _lines(frames)._replace(layer="/".join(scopes[:depth]) or None)


def _frames_of_scope(graph: Graph, scope: str) -> list[Frame]:
    """The part of the stack that all of its nodes share."""
    nodes = [users_node(n) for n in graph.nodes if f"{n.name}/".startswith(f"{scope}/")]
    stacks = [frames_of(node)[::-1] for node in (*nodes[:1], *nodes[-1:])]
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*stacks, strict=False))
    return [frame for frame, _ in shared][::-1]


def frames_of(node: Node) -> list[Frame]:
    """The stack that made the node, innermost first."""
    key = f"{node.name}@{node.graph.name}"
    keys = [key] if node.graph.is_function else [key, node.name]
    return traced_frames(node) or _stored_frames(node.graph.module.debug_info, keys)


def lines_after_loading(info: Any) -> Callable[[Node], str | None]:
    """Finds lines in a SavedModel's debug info for functions that the loader has renumbered."""
    candidates: dict[tuple[str, str], list[str]] = {}
    for key in (*info.name_to_trace_id, *info.traces):
        node, _, function = key.partition("@")
        candidates.setdefault((node, _NUMBERED.sub(r"\1", function)), []).append(key)

    def find(node: Node) -> str | None:
        # The nodes of a rewrite are named after the one that they replaced.
        name, function = node.name, _NUMBERED.sub(r"\1", node.graph.name)
        while name and (name, function) not in candidates:
            name = name.rpartition("/")[0]
        keys = candidates.get((name, function), ())
        lines = {_lines(_stored_frames(info, [key])).source for key in keys}
        return lines.pop() if len(lines) == 1 else None

    return find


def _lines(frames: Iterable[Frame]) -> Place:
    """The innermost line of each kind. Where all code is installed, the user's is too."""
    library = None
    for frame in frames:
        if is_imported([frame]):
            break  # The line that loaded a model would stand for all of its nodes.
        owner = _owner(frame.file)
        if owner is _Owner.USER:
            return Place(f"{frame.file}:{frame.line}", None, library)
        if owner is _Owner.LIBRARY:
            library = library or f"{frame.file}:{frame.line}"
    return Place(library)


def is_imported(frames: Iterable[Frame]) -> bool:
    """Whether the stack is that of loading a node, rather than that of making it."""
    return any(_IMPORTERS.search(frame.file.replace("\\", "/")) for frame in frames)


def saved_debug_info(folder: Path) -> Any | None:
    """What `SaveOptions(save_debug_info=True)` leaves in a SavedModel, if it can be read."""
    path = folder / "debug" / "saved_model_debug_info.pb"
    kind = type(tf.compat.v1.GraphDef().debug_info)
    try:
        return kind.FromString(path.read_bytes()) if path.is_file() else None
    except (OSError, DecodeError):
        return None


def traced_frames(node: Node) -> list[Frame]:
    op = traced_op(node)
    frames = () if op is None or op.traceback is None else reversed(op.traceback)
    return [Frame(frame.filename, frame.lineno, frame.name) for frame in frames]


def _stored_frames(info: Any, keys: Iterable[str]) -> list[Frame]:
    """Innermost first, from either of the two forms that TensorFlow has written."""
    if info is None:
        return []
    frames: Iterable[Any] = ()
    for name in keys:
        if name in info.name_to_trace_id and info.name_to_trace_id[name] in info.traces_by_id:
            ids = reversed(info.traces_by_id[info.name_to_trace_id[name]].frame_id)
            frames = [info.frames_by_id[id_] for id_ in ids if id_ in info.frames_by_id]
        elif name in info.traces:
            frames = info.traces[name].file_line_cols
    known = (frame for frame in frames if 0 <= frame.file_index < len(info.files))
    return [Frame(tf.compat.as_str_any(info.files[f.file_index]), f.line, f.func) for f in known]


class _Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()  # Python, TensorFlow, Keras or graphfix.


@lru_cache(maxsize=1024)
def _owner(filename: str) -> _Owner:
    path = filename.replace("\\", "/")
    if filename.startswith(_OWN_CODE):
        return _Owner.FRAMEWORK
    if package := _installed_package(path):
        return _Owner.FRAMEWORK if package in _FRAMEWORKS else _Owner.LIBRARY
    is_pythons = _NOT_USERS.search(path) or filename.startswith(_STANDARD_LIBRARY)
    return _Owner.FRAMEWORK if is_pythons else _Owner.USER


def _installed_package(path: str) -> str | None:
    if installed := _INSTALLED.match(path):
        return installed[1]
    # As after `pip install --target`.
    folders = (Path(entry) for entry in sys.path if entry and Path(path).is_relative_to(entry))
    folder = next((folder for folder in folders if any(folder.glob("*.dist-info"))), None)
    parts = Path(path).relative_to(folder).parts if folder else ()
    return parts[0] if len(parts) > 1 else None
