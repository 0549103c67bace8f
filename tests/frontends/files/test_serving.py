"""Signatures that TensorFlow Serving can take. It runs a SignatureDef in a session, as here."""

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from tests.support.compare import assert_same

TOKENS = tf.ragged.constant([[[1.0], [2.0, 3.0]], [], [[4.0]]])
WORDS = tf.ragged.constant([[5.0, 6.0], [7.0]])
LINKS = tf.SparseTensor([[0, 1], [2, 0]], [1.5, 2.5], [3, 3])
ARGS = TOKENS, {"links": LINKS, "weights": tf.constant([1.0, 2.0, 3.0])}, WORDS
SPECS = (
    tf.RaggedTensorSpec([None, None, None], tf.float32),
    {"links": tf.SparseTensorSpec([None, None]), "weights": tf.TensorSpec([None])},
    tf.RaggedTensorSpec([None, None], tf.float32),
)


def make_model(is_attribute):
    model = tf.Module()
    model.gain = tf.Variable(2.0)

    @tf.function(input_signature=SPECS)
    def serve(tokens, graph, words):
        return {
            "scaled": tokens * model.gain,
            "links": graph["links"] * graph["weights"],
            "padded": words.to_tensor(),
        }

    if is_attribute:  # Only then does the file keep the function's specs.
        model.serve = serve
    return model, serve


def parts(name, value):
    if isinstance(value, tf.SparseTensor):
        return {f"{name}.{p}": getattr(value, p) for p in ("indices", "values", "dense_shape")}
    splits = value.nested_row_splits
    names = ["row_splits"] if len(splits) == 1 else ["row_splits_0", "row_splits_1"]
    named = zip(["values", *names], [value.flat_values, *splits], strict=True)
    return {f"{name}.{part}": tensor for part, tensor in named}


def in_a_session(folder, key, feeds):
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def[key]
        assert set(signature.inputs) == set(feeds)
        assert all(info.name and info.dtype for info in signature.outputs.values())
        fetches = {name: info.name for name, info in signature.outputs.items()}
        return session.run(fetches, {signature.inputs[name].name: x for name, x in feeds.items()})


@pytest.mark.parametrize("target", ["cpu", "xla"])
@pytest.mark.parametrize("is_attribute", [True, False])
def test_a_plain_signature_is_added(tmp_path, is_attribute, target):
    model, serve = make_model(is_attribute)
    stock, fixed = str(tmp_path / "stock"), str(tmp_path / "fixed")
    tf.saved_model.save(model, stock, {"serve": serve})
    (note, *_) = graphfix.check(stock, target).notes
    assert "takes tokens only as tokens + tokens_1 + tokens_2" in note
    assert "cannot return links, cannot return scaled" in note
    assert "--plain-signatures" in note

    report = graphfix.rewrite_file(stock, fixed, target, plain_signatures=True)
    assert any("--xla_cpu_compilation_enabled" in n for n in report.notes) == (target == "xla")
    links, weights = ("graph.links", "graph.weights") if is_attribute else ("graph", "graph_3")
    feeds = {**parts("tokens", TOKENS), **parts(links, LINKS), **parts("words", WORDS)}
    feeds[weights] = ARGS[1]["weights"]
    want = serve(*ARGS)
    want = {**parts("scaled", want.pop("scaled")), **parts("links", want.pop("links")), **want}
    loaded = tf.saved_model.load(fixed)
    assert set(loaded.signatures) == {"serve", "serve_plain"}
    assert_same(loaded.signatures["serve_plain"](**feeds), want)
    served = in_a_session(fixed, "serve_plain", {name: x.numpy() for name, x in feeds.items()})
    assert_same({name: tf.constant(x) for name, x in served.items()}, want)

    tf.saved_model.save(loaded, str(tmp_path / "again"), loaded.signatures)
    assert not any("plain" in note for note in graphfix.check(fixed, target).notes)
    np.savez(tmp_path / "inputs.npz", **feeds)
    assert graphfix.verify(fixed, fixed, tmp_path / "inputs.npz", signature="serve_plain")


def test_a_plain_signature_converts(tmp_path):
    serve = tf.function(lambda words: tf.tanh(words), input_signature=SPECS[2:])
    graphfix.save(tf.Module(), str(tmp_path), {"s": serve}, target="tflite", plain_signatures=True)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path), ["s_plain"])
    run = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    got = run(**{name: x.numpy() for name, x in parts("words", WORDS).items()})
    assert_same({k: tf.constant(x) for k, x in got.items()}, parts("output_0", serve(WORDS)))


def test_values_beside_segment_ids_are_not_called_ragged(tmp_path):
    pair = tf.TensorSpec([None]), tf.TensorSpec([None], tf.int64)
    serve = tf.function(lambda pair: tf.math.segment_sum(*pair), input_signature=[pair])
    assert graphfix.save(tf.Module(), str(tmp_path), serve, target="cpu").notes == []


def test_a_sparse_input_of_tensorflow_1(tmp_path):
    stock, fixed = str(tmp_path / "stock"), str(tmp_path / "fixed")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        links = tf.compat.v1.sparse_placeholder(tf.float32, [None, None])
        total = tf.sparse.reduce_sum(links)
        tf.compat.v1.saved_model.simple_save(session, stock, {"links": links}, {"total": total})
    assert "cannot take links" in graphfix.check(stock, "cpu").notes[0]
    graphfix.rewrite_file(stock, fixed, "cpu", plain_signatures=True)
    feeds = {name: x.numpy() for name, x in parts("links", LINKS).items()}
    assert in_a_session(fixed, "serving_default_plain", feeds) == {"total": 4.0}
