import os
import sys
from pathlib import Path

import jax
import pytest
from harness_tools import EXAMPLES, in_empty_folder, run  # noqa: F401

from latentbench import registry
from latentbench.errors import UsageError


def plugin(path, name, before="", value="1"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        f"import dataclasses, latentbench as lb, toy_plugin\n{before}\n"
        f"@lb.register_model({name!r})\n"
        "@dataclasses.dataclass(frozen=True)\n"
        f"class Mine(toy_plugin.Guess):\n    value: float = {value}\n"
    )
    return path


@pytest.mark.parametrize(
    ("name", "before", "message"),
    [
        ("pca", "", "the model name 'pca' is taken by latentbench.models.pca"),
        ("a[b]", "", "cannot name a model"),
        (
            "mine",
            "import absent",
            r"mine.py, line 2: ModuleNotFoundError: No module named 'absent'",
        ),
        ("mine", "def (", r"failed to import: SyntaxError.*line 2"),
        ("mine", "lb.register_model('x')(int)", "must be a dataclass"),
    ],
)
def test_a_bad_plugin_gets_a_clear_error_and_leaves_nothing(name, before, message):
    known = registry.models()
    with pytest.raises(UsageError, match=message):
        run(plugins=[plugin("mine.py", name, before)])
    assert registry.models() == known and "mine" not in sys.modules


def test_plugins_may_share_a_file_name_with_each_other_and_with_a_library():
    files = [plugin("a/json.py", "a", value="2"), plugin("b/json.py", "b", value="3")]
    found = run(["a", "b"], plugins=files, seeds=1, jobs=1)
    assert [record.scores["error"] for record in found] == [1.25, 2.25]


def test_two_siblings_of_one_name_are_refused_rather_than_confused():
    files = [plugin(f"{name}/{name}.py", name, "import shared") for name in "ab"]
    for name in "ab":
        Path(name, "shared.py").touch()
    with pytest.raises(UsageError, match="imports 'shared', which could be"):
        run(plugins=files)


@pytest.mark.parametrize("how", [{"jobs": 1}, {}], ids=["worker", "debug"])
def test_a_change_to_jax_stays_with_the_cells_that_made_it(how):
    loud = "import jax, os; jax.config.update('jax_enable_x64', True); os.environ['LOUD'] = '1'"
    found = run(["loud", "guess[trouble=x64]"], plugins=[plugin("loud.py", "loud", loud)], **how)
    assert [record.scores["bits"] for record in found] == [64] * 3 + [32] * 3
    assert not jax.config.jax_enable_x64 and "LOUD" not in os.environ


def test_an_entry_point_registers(monkeypatch):
    plugin("site/installed_model.py", "installed")
    info = Path("site/installed_model-1.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: installed-model\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[latentbench]\nmine = installed_model\n")
    with registry.plugins([Path(__file__).with_name("toy_plugin.py")]):
        sys.path.insert(0, str(Path("site").resolve()))
        registry._discover.cache_clear()
        assert run("installed", seeds=1)[0].status == "ok"


def test_a_new_file_in_the_models_folder_registers_and_is_kept_apart(monkeypatch):
    import latentbench.models

    monkeypatch.setattr(registry, "MODELS", registry.models())
    Path("dropped").mkdir()
    Path("dropped/wide.py").write_text(
        "import dataclasses, types, jax, latentbench as lb\n"
        "jax.config.update('jax_enable_x64', True)\n"
        "@lb.register_model('wide')\n@dataclasses.dataclass(frozen=True)\n"
        "class Wide:\n    def fit(self, problem, *, key): return object()\n"
    )
    folders = [*latentbench.models.__path__, str(Path("dropped").resolve())]
    monkeypatch.setattr(latentbench.models, "__path__", folders)
    registry._discover.cache_clear()
    try:
        Path("bits.py").write_text(
            "import jax, latentbench as lb, toy_plugin\n"
            "@lb.register_task('bits')\nclass Bits(toy_plugin.Toy):\n"
            "    def score(self, fitted, dataset, *, key):\n"
            "        return toy_plugin.Scores({'x64': jax.config.jax_enable_x64})\n"
        )
        found = run(["wide", "persistence"], "bits", ["bits.py"], seeds=1, jobs=1)
    finally:
        del sys.modules["latentbench.models.wide"]
    assert [record.scores["x64"] for record in found] == [1, 0]


def test_the_examples_run_and_the_network_beats_the_linear_model():
    found = run(
        ["gru", "autoregression"], "van-der-pol", sorted(EXAMPLES.glob("*.py")), seeds=1, jobs=1
    )
    assert [record.status for record in found] == ["ok", "ok"]
    network, linear = (record.scores["rmse"] for record in found)
    assert network < linear / 2
    assert len(found[0].curves["train"]) > 10 and found[0].scores["compile_s"] > 0
