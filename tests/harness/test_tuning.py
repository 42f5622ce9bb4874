import collections
import tomllib
from pathlib import Path

import pytest
from harness_tools import TOY, fits, in_empty_folder, run  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

import latentbench as lb
from latentbench import records, registry, settings, tuning


def tune(models="guess", tasks="toy", plugins=(), **options):
    options = {"debug": "jobs" not in options} | options
    return lb.tune(tasks, models, plugins=[TOY, *plugins], **options)


def tune_on_toy(**attributes):
    with registry.plugins([TOY]):
        task = registry.tasks()["toy"]()
        vars(task).update(attributes)
        return tune(tasks=[("toy", task)])["toy"]["guess"]


def test_the_choice_follows_validation_data_and_run_uses_it():
    # The validation data is 0.25, and the test data 0.75.
    assert tune(jobs=1) == {"toy": {"guess": {"value": 0.25}}}
    assert min(fits()) >= tuning.FIRST_SEED
    assert collections.Counter(fits(2)) == {1 / 3: 6, 1: 3}
    assert 1.0 in fits(3)[-3:], "the defaults reach the last round"
    search = tomllib.loads(Path("settings/toy.toml").read_text())["guess"]["search"]
    assert (search["candidates"], search["budget"], search["score_of_defaults"]) == (9, 1, 0.75)
    assert records.read_folder("results") == []
    [record] = run(seeds=1)
    assert record.tuned and record.settings["value"] == 0.25


def test_a_search_resumes():
    tune()
    next(Path("results").rglob("*.trial")).unlink()
    tune()
    assert len(fits()) == 9 + 1


def test_r2_is_maximised():
    assert tune_on_toy(tune_by="r2") == {"value": 0.25}


def test_a_model_without_the_tasks_metric_is_judged_by_another():
    assert tune_on_toy(tune_by="r2_velocity") == {"value": 0.25}


def test_a_task_adds_to_the_grid_and_its_protocol_takes_from_it():
    grid = {"guess": {"trouble": ("no", "nan")}}
    assert tune_on_toy(grid=grid, protocol={"guess": {"value": 2}}) == {"trouble": "no"}
    assert set(fits(3)) == {2}


def test_a_grid_may_depend_on_the_problem_and_failed_candidates_lose():
    Path("mine.py").write_text(
        "import dataclasses, latentbench as lb, toy_plugin\n"
        "@lb.register_model('mine')\n@dataclasses.dataclass(frozen=True)\n"
        "class Mine(toy_plugin.Guess):\n"
        "    value: float = float('inf')\n    limit: int | None = None\n"
        "    def grid(self, problem):\n"
        "        return {'value': [problem.train.steps], 'limit': [None]}\n"
    )
    assert tune("mine", plugins=["mine.py"], jobs=1)["toy"]["mine"] == {"limit": None, "value": 4}
    assert run("mine", plugins=["mine.py"], seeds=1)[0].settings["limit"] is None


def test_shipped_choices_yield_to_the_users(monkeypatch):
    monkeypatch.setattr(settings, "shipped_folder", lambda: Path("shipped"))
    tune(ship=True)
    assert not Path("settings").exists()
    assert run(seeds=1)[0].settings["value"] == 0.25
    tune(candidates=1)
    assert run(seeds=1)[0].settings["value"] == 1


def test_a_model_with_no_grid_is_told_how_to_get_one():
    with pytest.raises(lb.UsageError, match="nothing to tune"):
        tune("persistence")


def test_each_round_has_a_third_of_the_places_and_thrice_the_training():
    assert tuning.schedule(27, 0.9) == [(27, 0.1), (9, 0.3), (3, 0.9)]
    assert tuning.schedule(2, 1.0) == [(2, 1.0)]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 30), st.integers(0, 4))
def test_a_sample_is_distinct_seeded_and_led_by_the_defaults(sizes, count, default):
    grid = {f"axis{at}": range(size) for at, size in enumerate(sizes)}
    defaults = dict.fromkeys(grid, default)
    chosen = tuning.sample(grid, defaults, count)
    whole = 1
    for size in sizes:
        whole *= size
    assert chosen[0] == defaults and chosen == tuning.sample(grid, defaults, count)
    distinct = {tuple(candidate.values()) for candidate in chosen}
    assert len(distinct) == len(chosen) == min(count, whole + (default >= min(sizes)))
    assert all(each[key] in grid[key] for each in chosen[1:] for key in grid)
