"""A TensorFlow that has lost a private part gets one message, which names the supported ones."""

import ast
import inspect
import runpy
import sys

import pytest
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.ops import while_v2

import graphfix
from graphfix import _tf_private
from graphfix.cli.main import main


def without_a_module(patch):
    patch.setitem(sys.modules, "tensorflow.python.util", None)


def without_a_function(patch):
    patch.delattr(while_v2, "_build_while_op")


def without_a_method_that_is_overridden(patch):
    patch.delattr(polymorphic_function.Function, "_clone")


def without_a_field_that_is_set(patch):
    stock = vars(polymorphic_function.Function)
    kept = {k: v for k, v in stock.items() if "_shared_rendezvous" not in names_in(v)}
    patch.setattr(polymorphic_function, "Function", type("Function", (), kept))


def names_in(member):
    return inspect.unwrap(member).__code__.co_names if inspect.isfunction(member) else ()


@pytest.mark.parametrize(
    ("remove", "named"),
    [
        (without_a_module, "tensorflow.python.util"),
        (without_a_function, "while_v2._build_while_op"),
        (without_a_method_that_is_overridden, "Function._clone"),
        (without_a_field_that_is_set, r"Function\._"),
    ],
)
def test_a_missing_part_is_named_with_the_supported_versions(monkeypatch, remove, named):
    remove(monkeypatch)
    with pytest.raises(graphfix.SetupError, match=rf"supports TensorFlow 2\.15 to .*{named}"):
        runpy.run_path(_tf_private.__file__)


def test_the_command_line_prints_only_that_message(monkeypatch, capsys):
    without_a_function(monkeypatch)
    monkeypatch.setattr(graphfix, "check", lambda *_, **__: runpy.run_path(_tf_private.__file__))
    assert main(["check", "model.pb"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("graphfix: graphfix supports TensorFlow 2.15 to")


def test_every_private_name_in_use_is_checked():
    tree = ast.parse(inspect.getsource(_tf_private))
    modules = {name for name, value in vars(_tf_private).items() if inspect.ismodule(value)}
    modules -= {"tf", *sys.stdlib_module_names}
    used = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and not node.attr.endswith("__")
        and (node.attr.startswith("_") or getattr(node.value, "id", None) in modules)
    }
    checked = set(" ".join(_tf_private.NEEDED.values()).replace(".", " ").split())
    own = {"_constants", "_graphfix_has_loops", "_key_of_constant", "_original_collector"}
    assert used - checked == own
