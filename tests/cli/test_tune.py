"""`graphfix rewrite --tune`, by a rigged clock."""

import json

import numpy as np
import pytest
import tensorflow as tf

from graphfix.cli.main import main
from graphfix.engine import progress
from tests.support.clock import rig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("tune"), tf.Module()
    model.gain = tf.Variable([1.0, 2.0])
    model.serve = tf.function(
        lambda x, counts: tf.reduce_sum(tf.exp(tf.repeat(x, counts, 0)) * model.gain, 1),
        input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int32)],
    )
    tf.saved_model.save(model, str(folder / "model"), model.serve)
    np.savez(folder / "batch.npz", x=np.float32([[1, 2], [3, 4]]), counts=np.int32([2, 1]))
    np.savez(folder / "bad.npz", x=np.float32([[1, 2], [3, 4]]), counts=np.int32([2, 1, 1]))
    np.savez(folder / "other.npz", y=[1])
    return folder


@pytest.fixture
def rewrite(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(flags, name="out"):
        status = main(["rewrite", "model", "-o", str(tmp_path / name), *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


def graph_in(model):
    return (model / "saved_model.pb").read_bytes()


def test_the_file_is_the_one_that_the_winners_options_give(rewrite, monkeypatch, tmp_path):
    rig(monkeypatch, chains=1.0)
    shares = []
    with progress.sent_to(lambda text, done: shares.append(done)):
        status, text = rewrite("--tune --inputs batch.npz --target cpu --json")
    tuning = json.loads(text)["tuning"]
    assert (status, tuning["winner"]) == (0, "chains")
    assert {t["form"]: (t["seconds"], t["options"]) for t in tuning["trials"]} == {
        "rewrite": (10, {"target": "cpu"}),
        "stock": (10, None),
        "xla": (10, {"target": "xla"}),
        "chains": (1, {"target": "cpu", "chains": True}),
    }
    assert [share for share in shares if share is not None][::4] == [0, 1 / 3, 2 / 3]
    rewrite("--target cpu --chains", "plain")
    assert graph_in(tmp_path / "out") == graph_in(tmp_path / "plain")


def test_if_stock_wins_the_copy_is_unchanged(rewrite, monkeypatch, folder, tmp_path):
    rig(monkeypatch, stock=1.0)
    status, text = rewrite("--tune --inputs batch.npz --target cpu --skip xla_regions,xla_chains")
    assert (status, "stock wins" in text) == (0, True)
    assert "chains: dropped, because it is the same graph as rewrite" in text
    assert graph_in(tmp_path / "out") == graph_in(folder / "model")


def test_under_determinism_nothing_is_timed(rewrite, monkeypatch):
    turns = rig(monkeypatch)
    status, text = rewrite("--tune --inputs batch.npz --deterministic")
    assert (status, turns, "not tuned, because under determinism" in text) == (0, [], True)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "--tune needs --inputs"),
        ("--inputs other.npz --target cpu", "the inputs lack 'counts'"),
        ("--inputs bad.npz --target cpu", "the model fails on the inputs"),
        ("--inputs batch.npz --target gpu@1.15", "cannot be gpu@1.15"),
        ("--inputs batch.npz --time", "--time needs --verify"),
    ],
)
def test_bad_input_writes_nothing(rewrite, tmp_path, flags, complaint):
    status, text = rewrite(f"--tune {flags}")
    assert (status, complaint in text, list(tmp_path.iterdir())) == (2, True, [])
