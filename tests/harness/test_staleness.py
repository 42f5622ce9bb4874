"""Which edits refit a cell, and which do not."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from harness_tools import TOY, fits, in_empty_folder, run  # noqa: F401

import latentbench as lb
from latentbench import collecting, fingerprints, records, registry, sources

MODEL = '''
"""A plugin."""
import dataclasses
import latentbench as lb
import toy_plugin
from helpers import near

@lb.register_model("mine")
@dataclasses.dataclass(frozen=True)
class Mine:
    def fit(self, problem, *, key):
        from helpers.lazy import FAR
        return toy_plugin.Guess(near.VALUE + FAR).fit(problem, key=key)
'''


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.fixture
def plugin():
    Path("helpers").mkdir()
    Path("helpers/near.py").write_text("VALUE = 1")
    Path("helpers/lazy.py").write_text("from .deep import FAR")
    Path("helpers/deep.py").write_text("FAR = 1")
    Path("helpers/unused.py").write_text("OTHER = 1")
    Path("mine.py").write_text(MODEL)
    return lambda **options: run(["guess", "mine"], plugins=["mine.py"], **{"seeds": 1} | options)


@pytest.mark.parametrize(
    ("change", "refitted"),
    [
        (("mine.py", "+ FAR", "- FAR"), [0]),
        (("helpers/near.py", "1", "2"), [3]),
        (("helpers/deep.py", "1", "3"), [4]),
        (("helpers/unused.py", "1", "2"), []),
        (("mine.py", '"""A plugin."""', '"""Reworded."""\n# A comment.\n'), []),
    ],
)
def test_an_edit_refits_the_cells_that_import_it(plugin, change, refitted):
    plugin()
    edit(*change)
    plugin()
    assert fits(3)[2:] == refitted


def test_workers_get_siblings_and_agree_with_this_process(plugin):
    here, there = plugin(), plugin(jobs=1, results="other")
    for one, other in zip(here, there, strict=True):
        assert (one.fingerprint, one.data_fingerprint) == (
            other.fingerprint,
            other.data_fingerprint,
        )
        assert (one.scores["error"], one.scores["draw"]) == (
            other.scores["error"],
            other.scores["draw"],
        )


def test_stale_seeds_outside_the_run_leave_the_folder_too(plugin):
    plugin(seeds=3)
    edit("helpers/near.py", "1", "2")
    plugin(seeds=1)
    left = [(record.model, record.seed) for record in records.read_folder("results")]
    assert left == [("guess", 0), ("guess", 1), ("guess", 2), ("mine", 0)]
    assert len(list(Path("results").rglob("*.stale"))) == 3


def test_a_report_made_after_an_edit_knows_what_is_stale(plugin):
    def stale():
        return [
            record.model for record in collecting.collect(["results"])["results"] if record.stale
        ]

    plugin()
    assert stale() == []
    edit("helpers/deep.py", "1", "2")
    assert stale() == ["mine"]
    plugin()
    assert stale() == []


def test_a_tasks_claims_and_figures_are_no_part_of_its_scores():
    kink = sources.read("latentbench.benchmarks.kink")

    def changes(old, new):
        assert old in kink.text
        edited = dataclasses.replace(kink, text=kink.text.replace(old, new))
        return sources.digest(edited) != sources.digest(kink)

    assert not changes("kink-calibration", "another-name")
    assert not changes("canvas.grid(", "canvas.other(")
    assert changes("TIMED_LENGTHS = (", "TIMED_LENGTHS = (1, ")


def test_reordered_options_and_more_seeds_refit_nothing():
    run(set=["guess.value=2", "guess.trouble=no"], seeds=1)
    run(set=["guess.trouble=no", "guess.value=2.0"], seeds=2)
    assert fits() == [0, 1]
    assert [record.seeds for record in records.read_folder("results")] == [2, 2]


def test_quick_and_full_records_stand_apart():
    quick, full = run(quick=True), run()
    assert [r.budget for r in quick + full] == ["quick"] * 2 + ["full"] * 3
    assert fits(2) == [0.05] * 2 + [1] * 3
    assert len(records.read_folder("results")) == 5


def test_changed_data_refits_and_absent_data_keeps_the_record():
    Path("reader.py").write_text(
        "import pathlib, latentbench as lb, toy_plugin\n"
        "from latentbench.errors import Unavailable\n"
        "@lb.register_task('read')\n"
        "class Read(toy_plugin.Toy):\n"
        "    def prepare(self):\n"
        "        if not pathlib.Path('data').exists(): raise Unavailable('put it in ./data')\n"
        "    def make(self, seed):\n"
        "        self.prepare()\n"
        "        return super().make(int(pathlib.Path('data').read_text()))\n"
    )

    def status():
        return run(tasks="read", plugins=["reader.py"], seeds=1)[0].status

    assert status() == "unavailable"
    for content in "778":
        Path("data").write_text(content)
        assert status() == "ok"
    Path("data").unlink()
    assert status() == "ok"
    assert fits() == [7, 8]


def test_a_model_depends_on_its_own_imports_alone():
    registry.models()
    code = sources.imported_by(["latentbench.models.svae"])
    assert {"latentbench.models.chain", "latentbench.models.training"} <= code.keys()
    assert not [name for name in code if any(x in name for x in ("rp_lds", "report", "jax"))]


NOTEBOOK = """
import dataclasses, jax, numpy as np, latentbench as lb, types
OFFSET = np.array([1.0])
@jax.jit
def double(x):
    return 2 * x
@lb.register_model("cell")
@dataclasses.dataclass(frozen=True)
class InNotebook:
    def fit(self, problem, *, key):
        "Words."
        return types.SimpleNamespace(value=float(double(OFFSET[0])), draw=0, bits=0)
"""


def test_a_notebook_class_reaches_workers_and_its_edits_count(monkeypatch):
    monkeypatch.setattr(registry, "MODELS", registry.models())

    def defined(text, **options):
        exec(text, {"__name__": "__main__"})
        return run("cell", seeds=1, **options)[0]

    first = defined(NOTEBOOK, jobs=1)
    assert first.scores["error"] == 1.25
    assert defined("\n\n" + NOTEBOOK.replace("Words", "Others")) == first
    assert defined(NOTEBOOK.replace("[1.0]", "[2.0]")).scores["error"] == 3.25
    assert defined(NOTEBOOK.replace("2 * x", "3 * x")).scores["error"] == 2.25


def test_the_state_of_a_task_instance_counts():
    with registry.plugins([TOY]):
        task = registry.tasks()["toy"]()
        for horizon in (5, 5, 6):
            task.horizon = horizon
            run(tasks=[("my / data", task)], seeds=1)
    assert fits() == [0, 0]


def test_the_data_fingerprint_ignores_last_bits_and_nothing_more():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 200, 3)) * np.array([[[1e-6, 1, 1e6]]]) + np.array(
        [[[0, 1e4, 0]]]
    )

    def digest(observations, **changes):
        split = lb.Split(lb.Sequences(observations))
        return fingerprints.of_data(
            dataclasses.replace(lb.Dataset(split, None, split, 2), **changes)
        )

    assert digest(np.nextafter(values, rng.normal(size=values.shape))) == digest(values)
    others = [digest(values[::-1]), digest(values, latent_dim=3)]
    for channel, change in ((0, 1e-8), (1, 1e-2), (2, np.nan)):
        edited = values.copy()
        edited[7, 9, channel] += change
        others.append(digest(edited))
    assert digest(values) not in others
