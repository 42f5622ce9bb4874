"""Fitting a GP state-space model: scaling, windows, the choice of a start, and training."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from latentbench.contract import Emission, Problem, Sequences, numpy_rng
from latentbench.errors import UsageError
from latentbench.models import subspace, training
from latentbench.models.gpssm import kernel_guess, starts
from latentbench.models.gpssm.families import Gaussian, Model
from latentbench.models.gpssm.feedback import Curvature, Visited
from latentbench.models.gpssm.prediction import FittedGPSSM, as_batch
from latentbench.models.gpssm.process import Affine, SparseGP
from latentbench.models.gpssm.starts import Start
from latentbench.models.gpssm.step import Data, Metric, State, Step, assemble
from latentbench.models.identification import learns_first_state, require_transitions
from latentbench.models.scaling import Scaling
from latentbench.models.training import Adam, Rule
from latentbench.models.windows import cut

if TYPE_CHECKING:
    from latentbench.models.gpssm import GPSSM

Schedule = Callable[[float], np.ndarray]

K = dict(
    rho=0.5,
    damp=0.01,
    trust=1.0,
    z=0.2,
    c=0.0,
    ell=2.0,
    trial=0.15,
    pole=0,
    s2=1.0,
    rem=4, eps=.1,
    truth=0,
    anchor=0,
    lsd=1.5,
    phases=2, fresh=.5, every=4, prox=10, ridge=1, floor=1, qmin=1e-6,
    q=1.0,
    kr=1,
    qr=1,
    hold=0.0,
)
#: The most trajectories of a window at which the next step linearises f.
_REMEMBERED = 8


@jax.enable_x64(True)
def fit(settings: GPSSM, problem: Problem, key: PRNGKeyArray) -> FittedGPSSM:
    require_transitions(problem.train)
    scaling, size = Scaling.fit(problem.train), problem.latent_dim
    data, rng = scaling.apply(problem.train.trimmed()), numpy_rng(key)
    known, state_scale = _known_emission(problem, scaling)
    candidates = _starts(settings, data, size, known, problem.budget)

    windows = cut(data, settings.window)
    order = rng.permutation(len(windows))
    fitting = max(1, settings.batch // (size * windows.steps))
    # Batches of equal size, so that a series a little too long is not split very unevenly.
    count = -(-len(windows) // -(-len(windows) // fitting))
    first = learns_first_state(data, size, settings.window)
    step = Step(
        settings.family, settings.trajectories, count, first
    )
    batch = as_batch(windows[order])

    total = training.steps_for(settings.steps, problem.budget)
    trial = int(K["trial"] * total) if len(candidates) > 1 else 0
    done = 0

    def run(state: State, steps: int, schedule: Schedule) -> tuple[State, float]:
        nonlocal done
        before, done = done, done + steps
        rules = _rules(schedule(settings.learning_rate), learns_emission=known is None)
        return training.iterate(
            step,
            state._replace(adam=Adam.start(state.adam.parameters, rules)),
            Data(
                batch,
                schedule(K["rho"] * (count / len(windows)) ** 0.5),
                {k: np.float64(v) for k, v in K.items()},
            ),
            steps=steps,
            key=jax.random.fold_in(key, before),
            progress=lambda at, _, **losses: problem.progress(before + at, total, **losses),
        )

    def begin(start: Start) -> State:
        if K["truth"]:
            t = TRUTH / state_scale if known else (TRUTH - scaling.mean) / scaling.scale
            start = start._replace(states=t)
        states = cut(Sequences(start.states, data.lengths), settings.window)[order]
        return _initialise(settings, start, data, np.nan_to_num(states.flat).swapaxes(0, 1), rng)

    if trial:
        trials = [run(begin(start), trial, training.warm_up) for start in candidates]
        if os.environ.get("V"):
            print("   trials", [round(t[1], 3) for t in trials])
        state, _ = min(trials, key=lambda result: result[1])
    else:
        state = begin(candidates[0])
    inputs = np.broadcast_to(
        batch.inputs[:, None], (*state.visited.states[1:].shape[:3], batch.inputs.shape[-1])
    )
    for phase in range(K["phases"], 0, -1):
        if done:
            state = jax.device_get(state)
            p = state.adam.parameters
            points = np.moveaxis(np.concatenate([state.visited.states[:-1], inputs], -1), 1, 2)[
                batch.moves
            ].reshape(-1, size + inputs.shape[-1])
            p["inducing"] = kernel_guess.choose_inducing(
                points,
                p["kernels"][1],
                np.exp(p["kernels"][0] - p["process"]),
                settings.inducing,
                rng,
            )
        state, _ = jax.device_get(
            run(
                state, (total - done) // phase, training.plateau if phase == 1 else training.warm_up
            )
        )

    noises = assemble(settings.kernel, state.adam.parameters)[1]
    visited = np.moveaxis(state.visited.states, 1, 2)[windows[order].within.T].reshape(-1, size)
    model = Model(state.gp, noises, state.initial if first else _anywhere(visited))
    return FittedGPSSM(settings.family, model, scaling, state_scale)


def _known_emission(
    problem: Problem, scaling: Scaling
) -> tuple[Emission | None, Float[np.ndarray, " D"] | None]:
    """The emission for scaled data and states, and the states' scale.

    The states are not centred, because that would change what a zero mean function says.
    """
    if problem.emission is None:
        return None, None
    matrix, offset, variance = (np.asarray(a, float) for a in vars(problem.emission).values())
    shape = (len(scaling.scale), problem.latent_dim)
    if matrix.shape != shape or not (variance > 0).all():
        raise UsageError(f"a known emission needs a matrix of shape {shape} and positive variances")
    matrix, offset = matrix / scaling.scale[:, None], (offset - scaling.mean) / scaling.scale
    reach = np.sqrt(np.mean(matrix**2, axis=0))
    scale = 1 / np.where(reach > 0, reach, 1)
    return Emission(matrix * scale, offset, variance / scaling.scale**2), scale


def _starts(
    settings: GPSSM, data: Sequences, size: int, known: Emission | None, budget: float
) -> list[Start]:
    found = []
    if settings.start != "outputs" and known is None:
        steps = training.steps_for(K.get("lin", 300), budget)
        found.append(starts.from_linear_model(data, size, steps, settings.mean_function))
    if settings.start != "linear" or not found:
        hidden = size > data.flat.shape[-1] and settings.start == "best"
        for pole in starts.POLES if hidden else starts.POLES[K["pole"] :][:1]:
            found.append(starts.from_outputs(data, size, pole, settings.mean_function, known))
    return found


def _initialise(
    settings: GPSSM,
    start: Start,
    data: Sequences,
    states: Float[np.ndarray, "T N D"],
    rng: np.random.Generator,
) -> State:
    points, targets = subspace.transitions(start.states, data)
    size, width, inducing = states.shape[-1], points.shape[-1], settings.inducing
    residuals = targets - points @ start.weights[:, :-1].T - start.weights[:, -1]
    log_variance, log_lengthscale, log_noise = kernel_guess.regress_kernels(
        points, residuals, linear=settings.mean_function == "linear", evaluations=30, rng=rng
    )
    log_process = start.noises.log_process + np.log(K["q"])
    importance = np.exp(log_variance - log_process)
    parameters = {
        "kernels": (log_variance, log_lengthscale),
        "inducing": kernel_guess.choose_inducing(
            points, log_lengthscale, importance, inducing, rng
        ),
        "process": log_process,
        "emission": (start.noises.matrix, start.noises.offset),
        "observation": start.noises.log_observation,
    }
    prior = assemble(settings.kernel, parameters, K['floor'])[0]
    rows = rng.permutation(len(points))[:2000]
    gp = jax.jit(SparseGP.regression)(
        prior, Affine(start.weights), points[rows], residuals[rows], np.exp(log_noise)
    )
    remembered = np.repeat(states[:, None], min(settings.trajectories, K["rem"]), axis=1)
    weights = inducing + width + 1
    curvature = Curvature(np.zeros((size, weights) * 2), np.zeros((size, weights, weights)))
    visited = Visited(remembered, np.zeros_like(states[1:]))
    return State(Adam.start(parameters, {}), gp, _anywhere(points[:, :size]), visited, Metric(curvature, gp.root, np.eye(size * (weights if settings.mean_function == 'linear' else inducing))), np.float64(0))


def _anywhere(states: Float[np.ndarray, "n D"]) -> Gaussian:
    """A prior for a sequence that may start at any of these states."""
    mean = states.mean(axis=0)
    return Gaussian(mean, subspace.second_moment(states - mean, 1e-2))


def _rules(rates: Float[np.ndarray, " knots"], *, learns_emission: bool) -> dict[str, Rule]:
    shares = {
        "kernels": K["kr"] * (np.linspace(0, 1, 401) >= K["hold"]),
        "inducing": K["z"],
        "process": K["qr"],
        "emission": K["c"] * (np.linspace(0, 1, 401) >= K["anchor"]) * learns_emission,
        "observation": (np.linspace(0, 1, 401) >= K["anchor"]) * learns_emission,
    }
    return {name: Rule(rates * share) for name, share in shares.items()}
