"""Fitting a GP state-space model: windows, short trials of each start, then training."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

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

#: The share of the steps that each start is tried for, and the fewest that tell starts apart.
_TRIAL, _SHORTEST_TRIAL = 0.15, 20
#: Training has up to this many phases, each with new inducing points, of at least this many steps.
_PHASES, _SHORTEST_PHASE = 3, 100
#: The length of the natural step on a full batch, and the emission's share of Adam's rate.
_NATURAL_RATE, _EMISSION_RATE = 0.5, 0.02
#: The most trajectories of a window at which the next step linearises f.
_REMEMBERED = 4
#: The nats a time step by which each later report is favoured. Only a collapse outweighs that.
_RECENCY = 0.02


@jax.enable_x64(True)
def fit(settings: GPSSM, problem: Problem, key: PRNGKeyArray) -> FittedGPSSM:
    require_transitions(problem.train)
    scaling = Scaling.fit(problem.train)
    data = scaling.apply(problem.train.trimmed())
    known, state_scale = _known_emission(problem, scaling)
    run = _Run(settings, problem, data, key)
    candidates = starts.candidates(settings, data, problem.latent_dim, known, problem.budget)

    trial = int(_TRIAL * run.total)
    if len(candidates) > 1 and trial >= _SHORTEST_TRIAL:
        state = run.best_of([candidate() for candidate in candidates], trial)
    else:
        state = run.begin(candidates[0]())
    for left in range(np.clip((run.total - run.done) // _SHORTEST_PHASE, 1, _PHASES), 0, -1):
        if run.done:
            state = run.with_new_inducing(state)
        schedule = training.plateau if left == 1 else training.warm_up
        state = run.train(state, (run.total - run.done) // left, schedule)

    noises = jax.device_get(_parts(settings.kernel, state.adam.parameters, state.inducing))[1]
    initial = state.initial
    if not run.step.learns_first:
        initial = _anywhere(run.visited_points(state)[:, : problem.latent_dim])
    return FittedGPSSM(settings.family, Model(state.gp, noises, initial), scaling, state_scale)


class _Run:
    """The windows of one fit, and its count of steps."""

    def __init__(self, settings: GPSSM, problem: Problem, data: Sequences, key: PRNGKeyArray):
        self.settings, self.problem, self.data, self.key = settings, problem, data, key
        self.total, self.done = training.steps_for(settings.steps, problem.budget), 0
        self.rng, size = numpy_rng(key), problem.latent_dim
        windows = cut(data, settings.window)
        self.order = self.rng.permutation(len(windows))
        self.batch = as_batch(windows[self.order])
        most = max(1, settings.batch // (size * windows.steps))
        # Batches of even size, so that data a little too long for one are split in halves.
        count = -(-len(windows) // -(-len(windows) // most))
        self.inducing, trajectories = settings.sizes(
            size, data.inputs.shape[-1], int(data.lengths.sum()), count * windows.steps
        )
        first = learns_first_state(data, size, settings.window)
        self.step = Step(settings.family, trajectories, count, first)

    def train(self, state: State, steps: int, schedule: Callable[[float], np.ndarray]) -> State:
        before, self.done = self.done, self.done + steps
        rates, learned = schedule(self.settings.learning_rate), self.problem.emission is None
        shares = {"dynamics": 1, "emission": _EMISSION_RATE * learned, "observation": learned}
        rules = {name: Rule(rates * share) for name, share in shares.items()}
        reports = itertools.count()

        def progress(step: int, steps: int, *, train: float | None = None, **_: object) -> None:
            self.problem.progress(before + step, self.total, train=train)

        state, _ = training.iterate(
            self.step,
            state._replace(adam=Adam.start(state.adam.parameters, rules)),
            Data(self.batch, schedule(_NATURAL_RATE * np.sqrt(self.step.count / len(self.order)))),
            steps=steps,
            key=jax.random.fold_in(self.key, before),
            progress=progress,
            validate=lambda state: float(state.level) - _RECENCY * next(reports),
        )
        return jax.device_get(state)

    def best_of(self, candidates: list[Start], steps: int) -> State:
        """The state with the lowest loss after a trial. A start that diverges has lost."""
        tried = []
        for start in candidates:
            try:
                tried.append(self.train(self.begin(start), steps, training.warm_up))
            except FloatingPointError:
                if start is candidates[-1] and not tried:
                    raise
        return min(tried, key=lambda state: float(state.level))

    def begin(self, start: Start) -> State:
        """Kernels, inducing points and q(u) by regression on the start's states."""
        settings, linear = self.settings, self.settings.mean_function == "linear"
        points, targets = subspace.transitions(start.states, self.data)
        rows = self.rng.permutation(len(points))[: kernel_guess.MOST_POINTS]
        points, size = points[rows], targets.shape[1]
        residuals = targets[rows] - points @ start.weights[:, :-1].T - start.weights[:, -1]
        log_variance, log_lengthscale, log_noise = kernel_guess.regress_kernels(
            points, residuals, linear=linear
        )
        dynamics = log_variance, log_lengthscale, start.noises.log_process
        parameters = {
            "dynamics": dynamics,
            "emission": (start.noises.matrix, start.noises.offset),
            "observation": start.noises.log_observation,
        }
        inducing = kernel_guess.choose_inducing(points, *dynamics, self.inducing, self.rng)
        prior, _ = _parts(settings.kernel, parameters, inducing)
        gp = _regression(prior, Affine(start.weights), points, residuals, np.exp(log_noise))

        windows = cut(Sequences(start.states, self.data.lengths), settings.window)[self.order]
        states = np.nan_to_num(windows.flat).swapaxes(0, 1)
        copies = np.repeat(states[:, None], min(self.step.trajectories, _REMEMBERED), axis=1)
        # The first step replaces the metric; only its shapes matter.
        width = self.inducing + start.weights.shape[1]
        curvature = Curvature(np.zeros((size, width) * 2), np.zeros((size, width, width)))
        metric = Metric(curvature, gp.root, np.eye(size * (width if linear else self.inducing)))
        visited, initial = Visited(copies, np.zeros_like(states[1:])), _anywhere(points[:, :size])
        return State(
            Adam.start(parameters, {}), inducing, gp, initial, visited, metric, np.zeros(())
        )

    def visited_points(self, state: State) -> Float[np.ndarray, "n E"]:
        """The states and inputs from which one trajectory of each window steps."""
        points = np.concatenate([state.visited.states[:-1, 0], self.batch.inputs], axis=-1)
        return points[self.batch.moves]

    def with_new_inducing(self, state: State) -> State:
        """The states and lengthscales have moved. The next step carries q(u) over."""
        points = self.rng.permutation(self.visited_points(state))[: kernel_guess.MOST_POINTS]
        dynamics = state.adam.parameters["dynamics"]
        inducing = kernel_guess.choose_inducing(points, *dynamics, self.inducing, self.rng)
        return state._replace(inducing=inducing)


_parts = jax.jit(assemble, static_argnums=0)
_regression = jax.jit(SparseGP.regression)


def _known_emission(
    problem: Problem, scaling: Scaling
) -> tuple[Emission | None, Float[np.ndarray, " D"]]:
    """The emission for scaled data and states, and the states' scale.

    The states are not centred, because that would change what a zero mean function says.
    """
    given, shape = problem.emission, (len(scaling.scale), problem.latent_dim)
    if given is None:
        return None, np.ones(problem.latent_dim)
    if np.shape(given.matrix) != shape or not np.all(given.variance > 0):
        raise UsageError(f"a known emission needs a matrix of shape {shape} and positive variances")
    matrix = given.matrix / scaling.scale[:, None]
    reach = np.sqrt(np.mean(matrix**2, axis=0))
    scale = 1 / np.where(reach > 0, reach, 1)
    offset = (given.offset - scaling.mean) / scaling.scale
    return Emission(matrix * scale, offset, given.variance / scaling.scale**2), scale


def _anywhere(states: Float[np.ndarray, "n D"]) -> Gaussian:
    """A prior for a sequence that may start at any of these states."""
    mean = states.mean(axis=0)
    return Gaussian(mean, subspace.second_moment(states - mean, 1e-2))
