"""Run this file with models' names to store them, in today's format, as fixtures."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentbench as lb
from latentbench import saving

FIXTURES = Path(__file__).parent / "fixtures" / "models"
KEY = jax.random.key(0)
STEPS = np.arange(60.0).reshape(2, 30, 1)
DATA = lb.Sequences(np.sin(STEPS * [0.3, 0.7] + 1), [30, 21], np.cos(STEPS))


class Pair(NamedTuple):
    left: object
    right: int = 7


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object
    label: str = "plain"


@dataclasses.dataclass
class Noisy:
    value: int

    def __post_init__(self):
        print("constructed")


class PlainFitted:
    def __init__(self, level):
        self.level = level

    def forecast(self, past, inputs, *, samples, key):
        return self.level


def predictions(fitted):
    found = {}
    if hasattr(fitted, "smooth"):
        found["latents"] = fitted.smooth(DATA, key=KEY).mean[:, :21:5]
    if hasattr(fitted, "forecast"):
        forecast = fitted.forecast(DATA, np.ones((2, 3, 1)), samples=2, key=KEY)
        found |= {"mean": forecast.mean, "variance": forecast.variance}
    return {name: np.asarray(array).tolist() for name, array in found.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def round_trip(value, path, rewrite=None):
    lb.save(value, path)
    if rewrite:
        with np.load(path) as archive:
            arrays = dict(archive)
        manifest = json.loads(arrays["manifest"].tobytes())
        rewrite(manifest)
        np.savez(path, **arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), "u1")})
    return lb.load(path)


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("*.npz")), ids=lambda path: path.stem)
def test_models_saved_by_earlier_releases_predict_as_they_did(stored):
    expected, found = (
        json.loads(stored.with_suffix(".json").read_text()),
        predictions(lb.load(stored)),
    )
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-3, atol=1e-4)


PLUGIN = """
import dataclasses, numpy as np

@dataclasses.dataclass
class Level:
    level: np.ndarray
"""


def test_another_process_loads_ours_unaided_and_a_plugins_on_request(tmp_path, monkeypatch):
    (tmp_path / "level_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    fitted = lb.fit("pca", DATA, latent_dim=1)
    lb.save(fitted, "pca")
    lb.save(__import__("level_plugin").Level(np.arange(3)), "level")
    del sys.modules["level_plugin"]
    script = """
import jax, sys, latentbench as lb
print(lb.load("pca").smooth(lb.Sequences([[[1, 2]]], inputs=[[[0]]]), key=None).mean.item())
try:
    lb.load("level")
except lb.UsageError as error:
    print("plugins=" in str(error), "level_plugin" in sys.modules)
print(lb.load("level", plugins=["level_plugin.py"]).level.sum())
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    here = fitted.smooth(lb.Sequences([[[1, 2]]], inputs=[[[0]]]), key=KEY).mean.item()
    assert lines == [str(here), "True False", "3"]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(
        LEAVES,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
            | st.builds(Pair, inner)
            | st.builds(Box, inner)
        ),
    )
)
def test_any_tree_comes_back_the_same(tmp_path_factory, tree):
    assert repr(round_trip(tree, tmp_path_factory.mktemp("tree") / "model")) == repr(tree)


def test_arrays_keep_their_kind_and_precision(path):
    with jax.enable_x64(True):
        double = jnp.array([1 + 1e-12])
    arrays = [np.eye(2, dtype="f4"), np.int16(3), np.array(2.0), jnp.arange(3), double]
    *loaded, key = round_trip([*arrays, KEY], path)
    for before, after in zip(arrays, loaded, strict=True):
        assert (type(after), after.dtype) == (type(before), before.dtype)
        np.testing.assert_array_equal(after, before)
    assert key == KEY


def test_equinox_networks_and_plain_fitted_classes(path):
    network = eqx.nn.MLP(2, 3, 4, 1, activation=jax.nn.gelu, key=KEY)
    loaded = round_trip(PlainFitted(network), path).level
    assert eqx.tree_equal(loaded, network)
    np.testing.assert_array_equal(
        eqx.filter_jit(loaded)(jnp.ones(2)), eqx.filter_jit(network)(jnp.ones(2))
    )


@pytest.mark.parametrize("content", [lambda x: x, np.array([{}]), Path()])
def test_what_needs_pickle_is_refused_and_the_old_file_kept(path, content):
    lb.save(Box(1), path)
    with pytest.raises(lb.UsageError, match=r"fitted\.content\[0\] is a"):
        lb.save(Box([content]), path)
    assert lb.load(path) == Box(1)


def test_loading_runs_no_constructor(path, capsys):
    value = Noisy(1)
    capsys.readouterr()
    assert round_trip(value, path) == value
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "name"), [("this", "Anything"), ("pathlib", "Path"), ("builtins", "print")]
)
def test_loading_imports_and_builds_only_data_classes(path, module, name):
    with pytest.raises(lb.UsageError, match="needs the dataclass"):
        round_trip(Box(1), path, lambda m: m["tree"].update({"module": module, "class": name}))
    assert "this" not in sys.modules


def test_a_class_is_found_after_its_module_has_moved(path):
    fitted = lb.fit("persistence", DATA, latent_dim=1)
    loaded = round_trip(fitted, path, lambda m: m["tree"].update(module="latentbench.old.place"))
    assert predictions(loaded) == predictions(fitted)


def test_a_new_field_takes_its_default_and_a_renamed_one_needs_a_migration(path, monkeypatch):
    assert round_trip(Box(1, "x"), path, lambda m: m["tree"]["fields"].pop("label")) == Box(1)

    def rename(tree, old, new):
        tree["fields"][new] = tree["fields"].pop(old)
        return tree

    with pytest.raises(lb.UsageError, match="fields of Box have changed"):
        round_trip(Box(1, "x"), path, lambda m: rename(m["tree"], "label", "tag"))
    monkeypatch.setitem(saving.MIGRATIONS, saving.FORMAT, lambda tree: rename(tree, "tag", "label"))
    monkeypatch.setattr(saving, "FORMAT", saving.FORMAT + 1)
    assert lb.load(path) == Box(1, "x")


def test_files_that_cannot_be_loaded_say_why(path):
    with pytest.raises(lb.UsageError, match="No such file"):
        lb.load(path)
    with pytest.raises(lb.UsageError, match=r"format 99.*upgrade"):
        round_trip(Box(1), path, lambda m: m.update(latentbench_model=99))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(lb.UsageError, match="damaged"):
        lb.load(path)


if __name__ == "__main__":
    for row in sys.argv[1:]:
        model = lb.fit(row, DATA, latent_dim=2, budget=0.01)
        stem = FIXTURES / f"{row.partition('[')[0]}-format-{saving.FORMAT}"
        lb.save(model, stem.with_suffix(".npz"))
        stem.with_suffix(".json").write_text(json.dumps(predictions(model)) + "\n")
