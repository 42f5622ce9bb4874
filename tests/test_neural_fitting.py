"""Whole fits of the models whose networks are float32, on data that strains it."""

import jax
import numpy as np
import pytest

import latentbench as lb
from latentbench import speed

ANGLES = 0.2 * np.arange(5010)
#: A rotation with no process noise, and almost none in the observations.
SERIES = np.stack([np.sin(ANGLES), np.cos(ANGLES), np.sin(ANGLES + 1)], -1)[None]
SERIES = SERIES + 1e-5 * np.random.default_rng(0).normal(size=SERIES.shape)


@pytest.mark.parametrize("model", ["rp-lds", "svae", "dkf"])
def test_a_long_nearly_noiseless_series_is_followed_at_any_scale(model):
    for scale in (1e-4, 1e4):
        data = lb.Sequences(scale * SERIES[:, :5000])
        fitted = lb.fit(model, data, latent_dim=2, network="affine", steps=600, window=50)
        latents = fitted.smooth(data, key=jax.random.key(0))
        design = np.c_[latents.mean[0], np.ones(5000)]
        residual = np.linalg.lstsq(design, SERIES[0, :5000])[1] / 5000
        forecast = fitted.forecast(data, np.zeros((1, 3, 0)), samples=200, key=jax.random.key(0))
        assert np.linalg.eigvalsh(latents.cov).min() > 0
        assert residual.max() < 0.01
        np.testing.assert_allclose(forecast.mean.mean(0) / scale, SERIES[:, 5000:5003], atol=0.35)
        # Components as narrow as this noise would leave the mixture with no tails.
        assert (forecast.variance.mean(0) > 0.33 * forecast.mean.var(0)).all()


def test_a_short_series_with_no_validation_data_is_not_overfitted():
    noise = np.random.default_rng(1).normal(size=(2, 150, 1))
    fitted = lb.fit("svae", lb.Sequences(noise[:1]), latent_dim=4)
    past, key = lb.Sequences(noise[1:, :100]), jax.random.key(0)
    forecast = fitted.forecast(past, np.zeros((1, 10, 0)), samples=500, key=key)
    np.testing.assert_allclose(forecast.mean.mean(0), 0, atol=0.4)
    np.testing.assert_allclose(forecast.mean.var(0) + forecast.variance.mean(0), 1, atol=0.4)


def test_speed_times_the_steps_of_a_fit():
    workload = {"shape": [4, 10, 2], "latent_dim": 1, "settings": {"steps": 50}}
    times = speed.time_steps("dkf-mf", workload)
    assert set(times) == {"cpu_ms_per_step", "compile_s"}
    assert all(value > 0 for value in times.values())


@pytest.mark.parametrize("names", [(["linear-3x6"], []), (["kink"], ["svae"])])
def test_speed_refuses_unknown_names_before_timing_anything(names):
    with pytest.raises(lb.UsageError, match="unknown"):
        speed.measure(*names)
