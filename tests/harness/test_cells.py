"""What a record says of a fit, and the order in which cells are fitted."""

import dataclasses
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from harness_tools import TOY, fits, in_empty_folder, run  # noqa: F401

from latentbench import cell, curves, planning, records, registry, scheduling, timing
from latentbench.benchmarks.kink import Kink
from latentbench.options import RunOptions


def test_nested_compiling_is_counted_once_and_apart(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "process_time", lambda: clock[0])

    @jax.jit
    def inner(x):
        clock[0] += 1
        return x + 1

    @jax.jit
    def outer(x):
        clock[0] += 10
        return inner(x)

    with timing.timed() as times:
        outer(1.0), outer(2.0)
        clock[0] += 100
    assert (times.compile_s, times.cpu_s) == pytest.approx((11, 100))


def curve_of(losses, steps=None, column="train"):
    curve = curves.Curve(lambda share: None)
    for step, loss in enumerate(losses, 1):
        curve(step, steps or len(losses), **{column: loss})
    return curve


@pytest.mark.parametrize("points", [25, 1000])
def test_still_improving(points):
    t, noise = np.linspace(0, 1, points), np.random.default_rng(0).normal(0, 0.01, points)
    assert curve_of(1e6 * np.exp(-200 * t) - t + noise).still_improving()
    assert curve_of(np.exp(-t), column="validation").still_improving()
    assert not curve_of(np.exp(-20 * t) + noise).still_improving()
    assert not curve_of(np.exp(-12 * t)).still_improving()
    assert not curve_of(t).still_improving()
    assert not curve_of(-t, steps=2 * points).still_improving(), "it stopped of its own accord"


def test_a_curve_is_capped_and_keeps_its_ends_and_rare_validation_losses():
    curve = curves.Curve(lambda share: None)
    for step in range(5000):
        curve(step, 5000, train=-step, validation=1.0 if step % 777 == 5 else None)
    kept = curve.thinned()
    assert len(kept["step"]) <= curves.MAX_POINTS
    assert (kept["train"][0], kept["train"][-1]) == (0, -4999)
    assert kept["validation"].count(1.0) == 7


def test_only_the_ceiling_is_given_the_system():
    dataset = Kink().make(100)
    systems = [cell.pose(dataset, role).system for role in ("model", "floor", "ceiling")]
    assert systems == [None, None, dataset.system] and dataset.system is not None


def planned(**options):
    options = RunOptions(**options)
    with registry.plugins(options.plugins):
        return planning.cells_of_run(planning.Plan(options, quick=options.quick), options)


def test_quick_picks_its_tasks_unless_some_are_named():
    quick = {name for name, build in registry.tasks().items() if build().quick}
    assert set(planning.Plan(RunOptions(models="pca"), quick=True).tasks) == quick
    cells = planned(models="pca", tasks="cartpole", quick=True)
    assert [(each.blank.task, each.blank.seed) for each in cells] == [
        ("cartpole", 0),
        ("cartpole", 1),
    ]


def test_a_plain_run_and_a_suite_include_the_variants_that_claims_need():
    for options in (RunOptions(), RunOptions(suite="rp-lds")):
        rows = [row.name for row in planning.Plan(options).rows["pendulum"]]
        assert {"svae", "svae[mask=40]"} <= set(rows) and len(set(rows)) == len(rows)
    assert "kink" not in planning.Plan(RunOptions(suite="rp-lds")).tasks


def test_long_cells_go_first_with_their_seeds_together():
    rows = [f"guess[value={value}]" for value in (1, 2, 3)]
    for record, seconds in zip(run(rows, seeds=1), (1.0, 50.0, 5.0), strict=True):
        timed = dataclasses.replace(record, scores=record.scores | {"fit_cpu_s": seconds})
        records.write(records.path_of(Path("results"), record), timed)
    work = scheduling.batches(planned(models=rows, tasks="toy", plugins=[TOY]))
    assert [[each.blank.settings["value"] for each in batch.cells] for batch in work] == [
        [2] * 3,
        [3] * 3,
        [1] * 3,
    ]


def test_kept_models_load_and_a_cell_without_one_is_fitted_again():
    import latentbench as lb

    run("pca", "kink", seeds=1)
    [record] = run("pca", "kink", seeds=1, keep_models=True)
    task, fitted = Kink(), lb.load("results/full/kink/pca/seed-0/model.npz")
    scores = task.score(fitted, task.make(0), key=jax.random.key(0))
    assert scores.values["r2"] == record.scores["r2"]
