"""Converts a function or a SavedModel with the stock converter, and runs it in that runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

OPSET = 17

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def named(call: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    """`call` as a tf.function whose inputs and outputs have names that sort in their order."""

    def flat(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = tf.nest.flatten(call(*inputs), expand_composites=True)
        return {f"out{index:02}": output for index, output in enumerate(outputs)}

    signature = [tf.TensorSpec(s.shape, s.dtype, f"in{index:02}") for index, s in enumerate(specs)]
    return tf.function(flat, input_signature=signature, autograph=False)


def _feed(inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"in{index:02}": np.asarray(value) for index, value in enumerate(inputs)}


def tflite(model: Any) -> Runner:
    """`model` is what `named` returns, or the folder that it was saved to as the signature."""
    if isinstance(model, Path):
        converter = tf.lite.TFLiteConverter.from_saved_model(str(model))
    else:
        concrete = model.get_concrete_function()
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    flatbuffer = converter.convert()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter, feed = tf.lite.Interpreter(model_content=flatbuffer), _feed(inputs)
        if isinstance(model, Path):
            signature = interpreter.get_signature_runner()
            given, wanted = signature.get_input_details(), signature.get_output_details()
            outputs = [wanted[name]["index"] for name in sorted(wanted)]
            del signature  # The interpreter does not allocate while one is held.
        else:
            given = {slot["name"]: slot for slot in interpreter.get_input_details()}
            outputs = [slot["index"] for slot in interpreter.get_output_details()]
        for name, slot in given.items():
            interpreter.resize_tensor_input(slot["index"], np.int32(feed[name].shape))
        interpreter.allocate_tensors()
        for name, slot in given.items():
            interpreter.set_tensor(slot["index"], feed[name])
        interpreter.invoke()
        slots = {slot["index"]: slot for slot in interpreter.get_output_details()}
        # The Python binding refuses to read a result that has no elements.
        return [
            np.zeros(slot["shape"], slot["dtype"])
            if 0 in slot["shape"]
            else interpreter.get_tensor(i)
            for i, slot in ((i, slots[i]) for i in outputs)
        ]

    return run


def onnx(model: Any) -> Runner:
    """As `tflite`. A folder is read the way that tf2onnx's command reads it."""
    import onnxruntime
    from tf2onnx import convert, tf_loader

    if isinstance(model, Path):
        graph, inputs, outputs, names = tf_loader.from_saved_model(
            str(model), None, None, return_tensors_to_rename=True
        )
        proto, _ = convert._convert_common(
            graph, input_names=inputs, output_names=outputs, tensors_to_rename=names, opset=OPSET
        )
    else:
        proto, _ = convert.from_function(model, model.input_signature, opset=OPSET)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(values: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed, wanted = _feed(values), sorted(output.name for output in session.get_outputs())
        return list(session.run(wanted, {i.name: feed[i.name] for i in session.get_inputs()}))

    return run


CONVERTERS = {"tflite": tflite, "onnx": onnx}


def results(name: str, folder: Path, examples: Sequence[Sequence[np.ndarray]]) -> list[Any]:
    """Converts a SavedModel, and gives its outputs for each example."""
    return list(map(CONVERTERS[name](folder), examples))


def versions(name: str) -> dict[str, str]:
    """Of what converts and runs, the converter first."""
    if name == "tflite":
        return {"tensorflow": tf.__version__}
    packages = {package: metadata.version(package) for package in ("tf2onnx", "onnxruntime")}
    return {**packages, "opset": str(OPSET)}


def listed_ops(name: str) -> list[str]:
    """The ops that the converter says it has a handler for. TFLite's publishes no such list."""
    if name == "tflite":
        return []
    from tf2onnx import handler, tfonnx  # noqa: F401  The second registers the handlers.

    return sorted(handler.tf_op.create_mapping(OPSET, None))
