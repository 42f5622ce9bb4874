from pathlib import Path

import pytest
from harness_tools import EXAMPLES, in_empty_folder  # noqa: F401

from latentbench import checking, registry

GOOD = """
import dataclasses, numpy as np, latentbench as lb

@lb.register_model("mine")
@dataclasses.dataclass(frozen=True)
class Mine:
    def fit(self, problem, *, key):
        return Fitted(np.nanmean(problem.train.flat) + lb.numpy_rng(key).normal() / 1000)

@dataclasses.dataclass
class Fitted:
    level: float

    def smooth(self, data, *, key):
        mean = np.nan_to_num(data.flat[..., :2])
        return lb.Latents(mean, np.broadcast_to(np.eye(2), (*mean.shape, 2)))

    def forecast(self, past, inputs, *, samples, key):
        last = np.nan_to_num(past.flat[np.arange(len(past)), past.lengths - 1])
        mean = self.level + last[None, :, None] + inputs.sum(-1).cumsum(1)[None, ..., None]
        return lb.Forecast(mean, np.ones_like(mean))
"""


def statuses(text, **how):
    Path("mine.py").write_text(text)
    with registry.plugins(["mine.py"]):
        return checking.check("mine", **how)


def test_a_good_model_passes_and_video_is_only_a_note():
    found = statuses(GOOD, thorough=True)
    assert [finding.status for finding in found] == ["ok"] * 10 + ["note"]


@pytest.mark.parametrize(
    ("good", "bad", "name", "message"),
    [
        ("Forecast(mean,", "Forecast(mean[0],", "fit and predict", "has shape"),
        ("ones_like", "zeros_like", "fit and predict", "must be positive"),
        ("np.eye(2)", "np.array([[1, 2], [2, 1]])", "fit and predict", "semi-definite"),
        ("return Fitted(", "Fitted(", "fit and predict", "no smooth or forecast"),
        ("self.level", "self.levle", "fit and predict", "mine.py, line 20"),
        (
            "return Fitted(",
            "problem.train.flat[:] *= 2; return Fitted(",
            "fit and predict",
            "in place",
        ),
        ("np.nan_to_num(data.flat[..., :2])", "data.flat[..., :2]", "missing values", "NaN marks"),
        (
            "np.nanmean(problem.train.flat)",
            "problem.train.flat.mean()",
            "unequal lengths",
            "padding",
        ),
        ("lb.numpy_rng(key)", "np.random", "repeatability", "a second fit"),
        ("self.level", "np.random.rand()", "repeatability", "a second call"),
        ("past.lengths - 1", "-1", "padding", "more padding changed the forecast mean"),
        (
            "np.nanmean(problem.train.flat)",
            "np.nan_to_num(problem.train.flat).mean()",
            "padding",
            "training",
        ),
        (".cumsum(1)", "[:, ::-1]", "inputs", "a later input changed an earlier"),
        ("inputs.sum(-1)", "inputs[..., 0]", "no inputs", "IndexError"),
    ],
)
def test_each_breach_is_found_and_explained(good, bad, name, message):
    failed = [f for f in statuses(GOOD.replace(good, bad), thorough=True) if f.status == "failed"]
    assert any(f.name.startswith(name) and message in f.message for f in failed), failed


def test_a_model_that_cannot_be_saved_gets_a_note():
    found = statuses(GOOD.replace("level: float", "level: float\n    hook: object = print"))
    assert [(f.name, f.status) for f in found if f.status != "ok"] == [
        ("saving and loading", "note")
    ]


@pytest.mark.parametrize(("file", "model"), [("numpy", "autoregression"), ("equinox", "gru")])
def test_the_examples_keep_the_contract(file, model):
    with registry.plugins([EXAMPLES / f"{file}_model.py"]):
        found = checking.check(model)
    assert [f.name[:6] for f in found if f.status != "ok"] == ["smooth"], found
