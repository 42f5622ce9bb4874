import json

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentbench as lb
from latentbench.cli import main
from latentbench.comparing import exports
from latentbench.comparing.options import CompareOptions
from latentbench.comparing.splitting import divide
from latentbench.comparing.task import RecordingTask

KEY = jax.random.key(0)
NAME = "=1+<b>x</b>_&"


def series(steps=200, seed=0):
    rng = np.random.default_rng(seed)
    phase = 0.2 * np.arange(steps) + rng.uniform(0, 6)
    states = np.column_stack([np.sin(phase), np.cos(phase)])
    outputs = states @ [[1, 0, 1], [0, 1, -2]] + 0.05 * rng.normal(size=(steps, 3))
    return pd.DataFrame(outputs, columns=["a", "b", NAME]).assign(state=states[:, 1])


def trials(lengths):
    frames = [series(steps, n).assign(trial=f"t{n}") for n, steps in enumerate(lengths)]
    return pd.concat(frames, ignore_index=True)


def task_of(source, reading=None, **options):
    return RecordingTask(lb.read(source, **reading or {}), CompareOptions(**options))


def score(task, model="persistence"):
    dataset = task.make(0)
    fitted = lb.fit(model, dataset.train.data, latent_dim=dataset.latent_dim)
    return task.score(fitted, dataset, key=KEY)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The command's folder, after a run on one series."""
    folder = tmp_path_factory.mktemp("compared")
    series().assign(dead=3.0).to_csv(folder / "kink.csv", index=False)
    arguments = "kink.csv --truth state --horizon 8 --model pca --model persistence --keep-models"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.chdir(folder)
        main(["compare", *arguments.split(), "--jobs", "1"])
    return folder


def test_forecasts_are_written_by_step_and_give_the_scores(compared):
    forecasts = pd.read_csv(compared / "reports/forecasts.csv").query("model == 'persistence'")
    rows, values = forecasts.query("channel == 'b'"), series()["b"].to_numpy()
    assert (rows["origin"].min(), rows["step"].max()) == (160, 199)
    np.testing.assert_allclose(rows["observed"], values[rows["step"]])
    np.testing.assert_allclose(rows["mean"], values[rows["origin"] - 1])
    scores = pd.read_csv(compared / "reports/scores.csv").query("model == 'persistence'")
    assert set(scores["task"]) == {"recording-kink"}
    scores = scores.set_index("metric")["value"]
    for metric, part in (("rmse", forecasts), ("rmse:b", rows)):
        error = np.sqrt(np.mean((part["mean"] - part["observed"]) ** 2))
        assert scores[metric] == pytest.approx(error)
    assert "rmse:dead" not in scores


def test_the_split_and_the_latents_cover_every_step_once(compared):
    split = pd.read_csv(compared / "reports/split.csv")
    parts = [["train", 0, 120], ["validation", 120, 160], ["test", 160, 200]]
    assert split[["part", "start", "stop"]].to_numpy().tolist() == parts
    latents = pd.read_csv(compared / "reports/latents.csv")
    assert latents["step"].tolist() == list(range(200))
    design = np.column_stack([latents.filter(like="mean_"), np.ones(200)])
    truth = series()["state"].to_numpy()
    error = design[160:] @ np.linalg.lstsq(design[:120], truth[:120])[0] - truth[160:]
    scores = pd.read_csv(compared / "reports/scores.csv").set_index(["model", "metric"])["value"]
    assert scores["pca", "r2"] == pytest.approx(1 - np.mean(error**2) / truth[160:].var())


def test_the_report_shows_notes_and_figures_and_keeps_names_as_text(compared):
    page = (compared / "reports/index.html").read_text(encoding="utf-8")
    assert "constant or missing in training: dead" in page
    assert "<b>x</b>" not in page
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    figures = " ".join(path.name for path in (compared / "reports/figures").iterdir())
    assert "forecasts" in figures
    assert "latents" in figures
    assert f"'{NAME}" in set(pd.read_csv(compared / "reports/forecasts.csv")["channel"])


def test_a_kept_model_gives_the_latents_that_were_written(compared):
    (path,) = compared.glob("results/*/*/pca/seed-0/model.npz")
    data = lb.Sequences(series().to_numpy()[None, :, :3])
    written = pd.read_csv(compared / "reports/latents.csv").filter(like="mean_")
    np.testing.assert_allclose(lb.load(path).smooth(data, key=KEY).mean[0], written, atol=1e-9)


PLUGIN = """
import dataclasses, numpy as np, latentbench as lb

@lb.register_model("best-at-three")
@dataclasses.dataclass(frozen=True)
class BestAtThree:
    error: float = 0.0

    def fit(self, problem, *, key):
        return BestAtThree(problem.latent_dim - 3.0)

    def forecast(self, past, inputs, *, samples, key):
        shape = (1, *inputs.shape[:2], *past.frame_shape)
        return lb.Forecast(np.full(shape, self.error), np.ones(shape))
"""


def test_the_latent_size_is_chosen_on_validation_data_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "three.py").write_text(PLUGIN)
    frame = series()
    frame.iloc[160:] += 2  # On the test data size 5 would win.
    how = {"models": "best-at-three", "plugins": "three.py", "debug": True, "reports": None}
    scores = lb.compare(frame, latent_dim=[2, 3, 5], **how).set_index("metric")["value"]
    assert scores["rmse"] > 1.9
    (path,) = (tmp_path / "results").rglob("*.json")
    assert "Latent size 3," in json.loads(path.read_text())["artefacts"]["notes"][-1]


def test_nothing_of_the_test_data_reaches_the_fit():
    frame, other = series(), series()
    other.iloc[160:] *= 100
    one, two = (task_of(each, {"truth": "state"}).make(0) for each in (frame, other))
    for part in ("train", "validation"):
        np.testing.assert_array_equal(getattr(one, part).data.flat, getattr(two, part).data.flat)


def test_scale_free_scores_ignore_units():
    plain = score(task_of(series())).values
    scaled = score(task_of(series() * [1e-6, 1, 1e6, 1] + [0, 1e3, 0, 0])).values
    for metric in ("nrmse", "nlpp_scaled", "coverage90"):
        assert scaled[metric] == pytest.approx(plain[metric])


def test_a_channel_that_wakes_up_late_does_not_outweigh_the_rest():
    quiet = np.r_[1e-9, np.zeros(159), np.random.default_rng(0).poisson(2, 40)]
    assert score(task_of(series().assign(quiet=quiet)), "pca").values["nrmse:quiet"] <= 1


def test_many_sequences_are_held_out_whole_and_short_ones_counted():
    task = task_of(trials([30] * 10 + [4, 1]), test="t0,t10,t11", horizon=5)
    split = exports.split(task.ids, task.stretches).set_index("sequence")
    assert sorted(split.index[split["part"] == "test"]) == ["t0", "t10", "t11"]
    assert (split["start"] == 0).all()
    assert "Too short for the horizon, and not forecast: 2 (t10, t11)." in task.notes
    assert np.isfinite(score(task, "pca").values["nrmse"])
    assert "not forecast: 1 (t1)" in " ".join(task_of(trials([100, 2])).notes)


@given(
    st.lists(st.integers(1, 60), min_size=2, max_size=14),
    st.sampled_from(["time", "sequence"]),
    st.sampled_from(["0.6,0.2,0.2", "50,0,50", "0.1,0.45,0.45"]),
)
def test_every_step_is_in_one_part_and_the_parts_are_in_order(lengths, by, split):
    lengths = np.array([50, *lengths])
    ids = list(map(str, range(len(lengths))))
    parts, _ = divide(lengths, ids, CompareOptions(split=split, split_by=by))
    reached = np.zeros_like(lengths)
    for part in parts.values():
        assert (part.start == reached[part.sequence]).all()
        assert (part.stop > part.start).all()
        reached[part.sequence] = part.stop
    assert (reached == lengths).all()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (series(3), {}, "nothing to test on"),
        (series(12), {}, "too short"),
        (series() * 0, {}, "constant or missing"),
        (series(), {"horizon": 41}, "at most 40 steps to forecast"),
        (series().mask(np.arange(200)[:, None].repeat(4, 1) > 150), {}, "to forecast is missing"),
        (series(), {"split": "0.5,0.5"}, "three shares"),
        (series(), {"split_by": "sequence"}, "nothing to train on"),
        (series(), {"latent_dim": "0"}, "whole numbers"),
        (series(), {"latent_dim": "1,2", "split": "0.8,0,0.2"}, "needs validation data"),
        (series(), {"horizon": 0}, "must be positive"),
        (series(), {"horizn": 3}, "nearest: horizon"),
    ],
)
def test_refusals_come_before_any_fit(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lb.UsageError, match=message):
        lb.compare(source, **options)
    assert not list(tmp_path.iterdir())
