"""Merging, statistics and verdicts."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_records import row
from scipy import stats

from latentbench import registry
from latentbench.errors import UsageError
from latentbench.report import (
    frames,
    results,
    score_plots,
    scores_frame,
    statistics,
    tables,
    verdicts,
)
from latentbench.report.formats import rounded
from latentbench.report.results import Estimate

TASKS = {name: build() for name, build in registry.tasks().items()}
BASELINES = ("svae", "dkf", "dkf-mf", "dkf-cnn")


def sections_of(records=(), **sources):
    return results.sections(results.merge({"mine": records, **sources}), TASKS)


def summary_of(records=(), **sources):
    return frames.summary(sections_of(records, **sources))


def verdict(words, records):
    (claim,) = [each for each in verdicts.judge(TASKS, sections_of(records)) if words in each.claim]
    return claim.verdict


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_errors_and_paired_tests_are_scipys(seed, count):
    a, b = np.random.default_rng(seed).normal(size=(2, count)).tolist()
    (section,) = sections_of(row("t", "a", nlpp=a, r2=a) + row("t", "b", nlpp=b, r2=b))
    assert section.entries[0].estimate("r2") == pytest.approx((np.mean(a), stats.sem(a), count))
    for metric, alternative in (("nlpp", "less"), ("r2", "greater")):
        expected = stats.ttest_rel(a, b, alternative=alternative).pvalue
        assert statistics.paired(*section.entries, metric).p == pytest.approx(expected)


def test_seeds_are_paired_only_where_their_data_agree():
    other = row("t", "b", rmse=[2, 4]) + row(
        "t", "b", rmse=[99], first_seed=2, data_fingerprint="x"
    )
    (section,) = sections_of(row("t", "a", rmse=[1, 2, 3]) + other)
    assert statistics.paired(*section.entries, "rmse").difference == (-1.5, 0.5, 2)


def test_bold_is_the_best_and_those_that_it_does_not_beat():
    (section,) = sections_of(
        row("t", "best", rmse=[1.0, 5.0, 9.0])
        + row("t", "noisy", rmse=[0.0, 9.0, 9.0])
        + row("t", "just-behind", rmse=[1.1, 5.1, 9.1])
        + row("t", "lucky", rmse=[0.1, 0.1, None])
        + row("t", "truth", rmse=[0, 0, 0], role="ceiling")
    )
    assert {entry.model for entry in statistics.unbeaten(section, "rmse")} == {"best", "noisy"}
    (single,) = sections_of(row("t", "a", rmse=[1]) + row("t", "b", rmse=[2]))
    assert statistics.unbeaten(single, "rmse") == set()


def test_win_rates_average_over_tasks_and_a_failure_loses():
    records = row("u", "a", r2=[0.9, 0.9]) + row("u", "b", r2=[0.5, 0.5]) + row("u", "c", r2=[0, 0])
    records += (
        row("v", "a", nlpp=[2, 2]) + row("v", "b", nlpp=[1, 1]) + row("v", "c", nlpp=[0, None])
    )
    ranking = statistics.ranking(sections_of(records + row("v", "rare", nlpp=[-9, -9])))
    assert ranking.win_rate.to_dict() == {"a": 0.75, "b": 0.75, "c": 0}
    assert ranking.loc["a", ["low", "high"]].tolist() == [0.5, 1]
    lone = statistics.ranking(sections_of(row("u", "a", r2=[0.9]) + row("u", "b", r2=[0.5])))
    assert lone.win_rate.tolist() == [1, 0] and lone.low.isna().all()


def test_every_status_has_its_row_and_reason():
    frame = scores_frame(
        row("t", "a", rmse=[1.0, None], not_applicable={"r2": "no smoother"})
        + row("drive", "a", rmse=[None], status="unavailable", reason="offline")
    ).set_index(["task", "seed", "metric"])[["status", "reason"]]
    assert frame.loc["t", 0, "rmse"].tolist() == ["ok", ""]
    assert frame.loc["t", 0, "r2"].tolist() == ["not-applicable", "no smoother"]
    assert frame.loc["t", 1, "rmse"].tolist() == ["failed", "it diverged"]
    assert frame.loc["drive", 0, "rmse_50"].tolist() == ["unavailable", "offline"]


def test_a_mean_over_too_few_seeds_is_marked_in_every_table():
    sections = sections_of(row("t", "a", rmse=[1, None, 3]) + row("t", "b", rmse=[5], seeds=3))
    for table in (tables.matrix(sections), *tables.of_task(sections[0])):
        for text in (table.markdown(), table.latex(), table.csv()):
            assert "(2/3)" in text and "(1/3)" in text
    assert tables.ranks(statistics.ranking(sections), sections).csv().count("seeds missing") == 2
    summary = frames.summary(sections)
    assert summary[["n", "seeds_asked", "seeds_failed"]].values.tolist() == [[2, 3, 1], [1, 3, 0]]
    assert math.isnan(summary.se[1])


def test_quick_and_full_records_are_never_pooled():
    summary = summary_of(row("t", "a", rmse=[1, 3]) + row("t", "a", rmse=[9, 9], budget="quick"))
    assert summary[["budget", "mean", "n"]].values.tolist() == [["full", 2, 2], ["quick", 9, 2]]


def test_folders_merge_and_count_a_shared_cell_once():
    there = row("t", "a", rmse=[2, 6], fit_cpu_s=[7, 7], first_seed=1)
    here = row("t", "a", rmse=[1, 2], fit_cpu_s=[1, 1])
    died = row("t", "a", rmse=[None], first_seed=2, data_fingerprint="")
    summary = summary_of(here + died, there=there)
    assert summary.loc[0, ["metric", "mean", "n"]].tolist() == ["rmse", 3, 3]


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (row("t", "a", rmse=[1.5]), r"rmse \(1 and 1.5\)"),
        (row("t", "a", rmse=[1], data_fingerprint="other"), "code, settings or data"),
        (row("t", "a", rmse=[1], first_seed=1, fingerprint="edited"), "code or settings"),
    ],
)
def test_folders_that_conflict_are_refused(theirs, cause):
    with pytest.raises(UsageError, match=f"a on t conflict.* mine .* there differ in {cause}"):
        summary_of(row("t", "a", rmse=[1]), there=theirs)


@pytest.mark.parametrize(
    ("own", "mean", "n", "source"),
    [
        (row("t", "a", rmse=[4]), 3, 3, "mine, published"),
        (row("t", "a", rmse=[4], fingerprint="edited"), 4, 1, "mine"),
        (row("t", "a", rmse=[4], fingerprint="old", stale=True), 2, 3, "published"),
        (row("t", "a", rmse=[None], status="unavailable"), 2, 3, "published"),
    ],
)
def test_own_records_overlay_the_published_ones(own, mean, n, source):
    summary = summary_of(own, published=row("t", "a", rmse=[1, 2, 3]))
    assert summary[["mean", "n", "source", "own"]].values.tolist() == [
        [mean, n, source, "mine" in source]
    ]


def test_stale_seeds_are_marked_and_never_averaged_with_current_ones():
    stale = row("t", "a", rmse=[9], first_seed=1, stale=True, fingerprint="old")
    assert summary_of(row("t", "a", rmse=[1]) + stale)["mean"].tolist() == [1]
    table = tables.matrix(sections_of(stale + row("t", "b", rmse=[1], tuned=False)))
    assert [cells[1].marks for cells in table.rows] == ["§", "‡"]
    assert "§ stale" in table.caption and "‡ not tuned" in table.caption


def test_a_users_model_is_set_against_the_best_published_one():
    published = row("t", "good", rmse=[2, 4]) + row("t", "poor", rmse=[5, 9])
    found = frames.differences(sections_of(row("t", "new", rmse=[1, 2]), published=published))
    assert found.loc[0, ["model", "reference", "difference", "se"]].tolist() == [
        "new",
        "good",
        -1.5,
        0.5,
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([0.7, 0.7], [0.4, 0.4], "reproduced"),
        ([0.69, 0.69], [0.1, 0.1], "inconclusive"),
        ([0.9, 0.9], [0.41, 0.41], "inconclusive"),
        ([0.4, 0.4], [0.1, 0.1], "not reproduced"),
        ([0.9, 0.9], [0.7, 0.7], "not reproduced"),
        ([0.9, None], [0.1, 0.1], "inconclusive"),
        ([0.9, 0.9], [None, None], "inconclusive"),
    ],
)
def test_the_thresholds_of_decoding(ours, theirs, expected):
    records = row("pendulum", "rp-lds", r2_velocity=ours)
    records += [record for m in BASELINES for record in row("pendulum", m, r2_velocity=theirs)]
    assert verdict("2c", records) == expected


def test_the_angle_takes_the_better_of_its_two_metrics():
    records = []
    for model in ("rp-lds", *BASELINES):
        records += row("pendulum", model, r2_angle=[0.2], r2_sin=[0.9])
        records += row(
            "pendulum-cifar", model, r2_angle=[0.1 + 0.7 * (model == "rp-lds")], r2_sin=[0]
        )
    assert verdict("Figure 4", records) == "reproduced"
    assert verdict("Figure 4", records[::2]) == "not run"


@pytest.mark.parametrize(("ours", "expected"), [(0.97, "reproduced"), (0.969, "not reproduced")])
def test_comparable_means_within_two_hundredths_on_every_task(ours, expected):
    records = []
    for task, r2 in (("linear-3x5", 0.999), ("linear-5x10", 0.99), ("linear-10x20", ours)):
        records += row(task, "rp-lds", r2=[r2]) + row(task, "oracle", r2=[1], role="ceiling")
        records += [record for model in BASELINES for record in row(task, model, r2=[0.99])]
    assert verdict("2a", records) == expected


@pytest.mark.parametrize(
    ("r2", "budget", "expected"),
    [(0.95, "full", "reproduced"), (0.94, "full", "not reproduced"), (0.5, "quick", "not run")],
)
def test_near_one_is_judged_at_the_full_budget_alone(r2, budget, expected):
    records = [row("swiss-roll", model, r2=[r2], budget=budget)[0] for model in ("rp-lds", "svae")]
    assert verdict("2b", records) == expected


@pytest.mark.parametrize(
    ("vcdt", "expected"),
    [([1, 1.1, 1], "reproduced"), ([0, 3, 2], "inconclusive"), ([0, 3, 3.1], "not reproduced")],
)
def test_beating_needs_a_significant_difference(vcdt, expected):
    records = row("cartpole", "vcdt", nlpp_paper=vcdt)
    records += row("cartpole", "gpssm-factorised-nonlinear", nlpp_paper=[2, 2, 2])
    records += row("cartpole", "gpssm-factorised-linear", nlpp_paper=[3, 3, 3])
    assert verdict("In NLPP", records) == expected
    assert verdict("In RMSE", records) == "not run"


@pytest.mark.parametrize(("power", "expected"), [(2.8, "reproduced"), (2.0, "not reproduced")])
def test_growth_is_judged_without_the_fixed_cost(power, expected):
    records = []
    for model, slope in (("vcdt", 1.1), ("gpssm-cubic", power)):
        cost = {"length": [1, 2, 4, 8], "cpu_s": [50 + length**slope for length in (1, 2, 4, 8)]}
        records += row("kink", model, nlpp=[1], artefacts={"cost": cost})
    assert verdict("cost is linear", records) == expected


@pytest.mark.parametrize(
    ("mean", "se", "text"),
    [
        (0.91234, 0.0456, "0.91 ± 0.05"),
        (0.91234, 0.0123, "0.912 ± 0.012"),
        (1234.5, 67.0, "1230 ± 70"),
        (-0.0001, 0.5, "0.0 ± 0.5"),
        (0.012345, math.nan, "0.0123"),
        (1.0, 1e-12, "1.0000 ± 0.0000"),
        (3.21e9, 4e8, "3.2e+09 ± 4.0e+08"),
    ],
)
def test_numbers_have_the_digits_that_their_error_supports(mean, se, text):
    assert rounded(Estimate(mean, se, 3)) == text


@given(st.floats(-1e30, 1e30, allow_subnormal=False), st.floats(0, 1e30, allow_subnormal=False))
def test_rounding_moves_a_mean_by_less_than_its_error_or_a_hundredth(mean, se):
    shown = float(rounded(Estimate(mean, se, 3)).split()[0])
    assert abs(shown - mean) <= max(se, abs(mean) / 100)


def test_the_matrix_shades_by_score_and_not_by_rank():
    def shaded(metric, **means):
        records = []
        for model, mean in means.items():
            role = "floor" if "floor" in model else "model"
            records += row("t", model, role=role, **{metric: [mean]})
        (section,) = results.sections(results.merge({"own": records}), {})
        return {entry.model: shade for entry, shade in score_plots.shades(section).items()}

    assert shaded("r2", a=0.01, b=-0.2, floor=0.0) == {"a": 0.01, "b": 0, "floor": 0}
    found = shaded("nlpp", a=1.0, b=2.5, wild=90.0, floor=3.0, good_floor=2.0)
    assert found == {"a": 1, "b": 0.25, "wild": 0, "floor": 0, "good_floor": 0.5}
