"""Fitting a GP state-space model: windows, short trials of each start, then training."""

from __future__ import annotations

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
from latentbench.models.gpssm.step import MEMORY, Data, Metric, State, Step, Trend, assemble
from latentbench.models.identification import learns_first_state, require_transitions
from latentbench.models.scaling import Scaling
from latentbench.models.training import Adam, Rule
from latentbench.models.windows import cut

if TYPE_CHECKING:
    from latentbench.models.gpssm import GPSSM

#: The shares of the steps that the starts are tried for. The linear one begins near its optimum.
_LINEAR_TRIAL, _OUTPUTS_TRIAL = 0.2, 0.35
#: The fewest steps of the linear trial that tell the starts apart.
_SHORTEST_TRIAL = 16
#: Training has up to this many phases, each with new inducing points, of at least this many steps.
_PHASES, _SHORTEST_PHASE = 3, 100
#: The length of the natural step on a full batch.
_NATURAL_RATE = 0.5
#: Its curvature is renewed every second step up to this many inducing values, else every fourth.
_CHEAP_CURVATURE = 256
#: Shares of Adam's rate, for the parameters that are not logarithms.
_INDUCING_RATE, _EMISSION_RATE = 0.1, 0.04
#: The most trajectories of a window at which the next step linearises f.
_REMEMBERED = 4
#: The nats a time step by which a start must beat a safer one. States that begin as filtered
#: inputs have more freedom than the bound charges for, and at an equal bound they forecast worse.
_LEAD = 0.1
#: And by which free kernels must beat nearly linear ones: smaller gains are fitted to noise.
_BENDS_MUST_GAIN = 0.05
#: Rises of the loss over its lowest, in nats a time step beyond its noise. A state past the first
#: is not returned, and one past the second is a collapse.
_LAPSE, _COLLAPSE = 0.1, 1.0
#: The collapses that one phase may recover from.
_SETBACKS = 4
#: How many of the latest best states are kept to resume from.
_KEPT = 5

type Schedule = Callable[[float], np.ndarray]


class _Collapse(Exception):
    """Carries the best states before the loss leapt."""

    def __init__(self, bests: list[State]) -> None:
        self.bests = bests


@jax.enable_x64(True)
def fit(settings: GPSSM, problem: Problem, key: PRNGKeyArray) -> FittedGPSSM:
    require_transitions(problem.train)
    scaling = Scaling.fit(problem.train)
    data = scaling.apply(problem.train.trimmed())
    known, state_scale = _known_emission(problem, scaling)
    run = _Run(settings, problem, data, key)
    if settings.start == "linear" and known is not None:
        raise UsageError("start=linear chooses its own coordinates, but the emission is known")
    state = run.search(known)
    noises = jax.device_get(_parts(settings.kernel, state.adam.parameters))[1]
    initial = state.initial
    if not run.step.learns_first:
        initial = _anywhere(run.visited_points(state)[:, : problem.latent_dim])
    return FittedGPSSM(settings.family, Model(state.gp, noises, initial), scaling, state_scale)


class _Run:
    """The windows of one fit, and its count of steps."""

    def __init__(self, settings: GPSSM, problem: Problem, data: Sequences, key: PRNGKeyArray):
        self.settings, self.problem, self.data, self.key = settings, problem, data, key
        self.total, self.done = training.steps_for(settings.steps, problem.budget), 0
        self.gave_up = False
        #: The best states of the last phase that ran to its end.
        self.reserve: list[State] = []
        self.rng, size = numpy_rng(key), problem.latent_dim
        self.has_hidden_states = size > data.flat.shape[-1]
        windows = cut(data, settings.window)
        self.order = self.rng.permutation(len(windows))
        self.batch = as_batch(windows[self.order])
        most = max(1, settings.batch // (size * windows.steps))
        # Batches of even size, so that data a little too long for one are split in halves.
        count = -(-len(windows) // -(-len(windows) // most))
        self.inducing, trajectories = settings.sizes(
            size, data.inputs.shape[-1], int(np.isfinite(data.flat).sum()), count * windows.steps
        )
        first = learns_first_state(data, size, settings.window)
        self.step = Step(settings.family, trajectories, count, first)
        self.share = count / len(windows)

    def search(self, known: Emission | None) -> State:
        """Try each start, train the better, and keep its bends only if they pay."""
        start, mean_function = self.settings.start, self.settings.mean_function
        size, trial = self.problem.latent_dim, int(_LINEAR_TRIAL * self.total)
        if start == "outputs" or known is not None:
            return self.finish(
                self.begin(starts.from_outputs(self.data, size, mean_function, known))
            )
        linear = starts.from_linear_model(
            self.data, size, self.problem.budget, mean_function, self.rng
        )
        if start == "linear" or trial < _SHORTEST_TRIAL:
            return self.finish(self.begin(linear))
        straight = self.train(self.begin(linear), trial // 2, training.plateau, held="kernels")
        state = self.train(straight, trial // 2, training.warm_up)
        rival = self.begin(starts.from_outputs(self.data, size, mean_function, None))
        rival = self.train(rival, int(_OUTPUTS_TRIAL * self.total), training.warm_up)
        if self.loss(rival) < self.loss(state) - _LEAD * self.has_hidden_states:
            state = rival
        state = self.finish(state)
        return state if self.loss(state) < self.loss(straight) - _BENDS_MUST_GAIN else straight

    def loss(self, state: State) -> float:
        return float((self.afresh(state) if self.share < 1 else state).trend.level)

    def afresh(self, state: State) -> State:
        """With a trend that owes nothing to earlier steps."""
        trend = Trend.unknown() if self.share == 1 else Trend.of(self.replay(state))
        return state._replace(trend=trend)

    def soundest(self, bests: list[State]) -> State:
        """With minibatches, the latest may hold a harmful step that only later batches showed."""
        if self.share == 1 or len(bests) == 1:
            return bests[-1]
        return min(bests, key=lambda state: self.replay(state).mean())

    def replay(self, state: State) -> Float[np.ndarray, " n"]:
        """Losses on the same batches for every state: batches can differ more than states do."""
        still, losses = training.warm_up(0.0), []
        rules = dict.fromkeys(state.adam.parameters, Rule(still))

        def keep(step: int, steps: int, *, train: float | None = None, **_: object) -> None:
            losses.append(train)

        training.iterate(
            self.step,
            state._replace(adam=Adam.start(state.adam.parameters, rules), trend=Trend.lenient()),
            Data(self.batch, still, np.array(1)),
            steps=MEMORY,
            key=self.key,
            progress=keep,
        )
        return np.array(losses)

    def finish(self, state: State) -> State:
        anneal, steps = self.settings.anneal, self.total - self.done
        phases = int(np.clip(steps if anneal < 1 else steps // _SHORTEST_PHASE, 1, _PHASES))
        for left in range(phases, 0, -1):
            if self.done:
                state = self.with_new_inducing(state)
            if annealing := anneal < 1 and left < phases:
                state = _with_less_noise(state, anneal ** (1 / (phases - 1)))
                state = self.afresh(state)  # The loss may now rise.
            schedule = training.plateau if left == 1 else training.warm_up
            steps = (self.total - self.done) // left
            state = self.train(state, steps, schedule, held="process" if annealing else "")
        return state

    def train(self, state: State, steps: int, schedule: Schedule, *, held: str = "") -> State:
        """Where training collapses, it resumes from the best state so far at half the rates.

        One phase of a fit may end early at that state: new inducing points often cure it. Or
        else the phase before ended on a ruinous step, which no loss has shown. So a fit goes back
        to the reserve before it fails, or ends on a state from which it could not move.
        """
        end = self.done + steps
        for setbacks in range(_SETBACKS + 1):
            try:
                return self._descend(state, end, schedule, 0.5**setbacks, held)
            except _Collapse as collapse:
                state = self.soundest(collapse.bests)
        ends_stuck = self.done + steps == end == self.total
        if self.reserve and (self.gave_up or ends_stuck):
            state, self.reserve = self.soundest(self.reserve), []
            return self.train(state, end - self.done, schedule, held=held)
        if self.gave_up or not np.isfinite(state.trend.level):  # type: ignore[call-overload]
            raise FloatingPointError(f"training diverged again and again by step {self.done}")
        self.gave_up = True
        return jax.device_get(state)

    def _descend(self, state: State, end: int, schedule: Schedule, pace: float, held: str) -> State:
        before, share = self.done, self.share
        learned = self.problem.emission is None
        # Adam's jitter in each entry of C adds up in the likelihood.
        emission_rate = _EMISSION_RATE * min(
            4 / state.adam.parameters["emission"][0].size ** 0.5, 1
        )
        shares = {
            "kernels": 1,
            "process": 1,
            "inducing": _INDUCING_RATE,
            # With more states than outputs, any emission is a mere change of coordinates.
            "emission": emission_rate * (learned and not self.has_hidden_states),
            "observation": learned,
        }
        rates = schedule(pace * self.settings.learning_rate)
        rules = {name: Rule(rates * part * (name != held)) for name, part in shares.items()}
        # A batch may reach where the others have not, so each brings its own curvature.
        renewal = np.array(1 if share < 1 else 2 if state.gp.mean.size <= _CHEAP_CURVATURE else 4)
        bests, sound = [state], state

        def check(state: State) -> float:
            nonlocal bests, sound
            level, (lowest, deviation) = float(state.trend.level), map(float, bests[-1].trend)
            if not level < lowest + _COLLAPSE + 5 * deviation:
                raise _Collapse(bests)
            if level < lowest + _LAPSE + 3 * deviation:
                sound = state
            if level < lowest:
                bests = [*bests, state][-_KEPT:]
            return 0.0

        def progress(step: int, steps: int, *, train: float | None = None, **_: object) -> None:
            self.done = before + step
            self.problem.progress(self.done, self.total, train=train)

        training.iterate(
            self.step,
            state._replace(adam=Adam.start(state.adam.parameters, rules)),
            Data(self.batch, schedule(pace * _NATURAL_RATE * share**0.5), renewal),
            steps=end - before,
            key=jax.random.fold_in(self.key, before),
            progress=progress,
            validate=check,
        )
        self.reserve = jax.device_get(bests)
        return jax.device_get(self.soundest([*bests, sound]) if pace < 1 else sound)

    def begin(self, start: Start) -> State:
        """Kernels, inducing points and q(u) by regression on the start's states."""
        settings, linear = self.settings, self.settings.mean_function == "linear"
        points, targets = subspace.transitions(start.states, self.data)
        rows = self.rng.permutation(len(points))[: kernel_guess.MOST_POINTS]
        points, size = points[rows], targets.shape[1]
        residuals = targets[rows] - points @ start.weights[:, :-1].T - start.weights[:, -1]
        log_process = np.asarray(start.noises.log_process)
        log_variance, log_lengthscale, log_noise = (
            kernel_guess.nearly_linear(residuals, log_process, points.shape[1])
            if start.linear
            else kernel_guess.regress_kernels(points, residuals, log_process, linear=linear)
        )
        dynamics = log_variance, log_lengthscale, log_process
        parameters = {
            "kernels": (log_variance, log_lengthscale),
            "process": log_process,
            "inducing": kernel_guess.choose_inducing(points, dynamics, self.inducing, self.rng),
            "emission": (start.noises.matrix, start.noises.offset),
            "observation": start.noises.log_observation,
        }
        prior, _ = _parts(settings.kernel, parameters)
        gp = _regression(prior, Affine(start.weights), points, residuals, np.exp(log_noise))

        windows = cut(Sequences(start.states, self.data.lengths), settings.window)[self.order]
        states = np.nan_to_num(windows.flat).swapaxes(0, 1)
        copies = np.repeat(states[:, None], min(self.step.trajectories, _REMEMBERED), axis=1)
        # The first step replaces the metric; only its shapes matter.
        width = self.inducing + start.weights.shape[1]
        curvature = Curvature._make(map(np.zeros, [(size, width) * 2, (size, width, width)]))
        learned = size * (width if linear else self.inducing)
        metric = Metric._make((curvature, gp.root, np.eye(learned)))
        visited = Visited._make((copies, np.zeros_like(states[1:])))
        adam, initial = Adam.start(parameters, {}), _anywhere(points[:, :size])
        return self.afresh(State._make((adam, gp, initial, metric, visited, Trend.unknown())))

    def visited_points(self, state: State) -> Float[np.ndarray, "n E"]:
        """The states and inputs from which one trajectory of each window steps."""
        points = np.concatenate([state.visited.states[:-1, 0], self.batch.inputs], axis=-1)
        return points[self.batch.moves]

    def with_new_inducing(self, state: State) -> State:
        """The states and lengthscales have moved. The next step carries q(u) over."""
        points = self.rng.permutation(self.visited_points(state))[: kernel_guess.MOST_POINTS]
        dynamics = (*state.adam.parameters["kernels"], state.adam.parameters["process"])
        inducing = kernel_guess.choose_inducing(points, dynamics, self.inducing, self.rng)
        return state._replace(adam=Adam.start(state.adam.parameters | {"inducing": inducing}, {}))


def _with_less_noise(state: State, share: float) -> State:
    """Q times `share`, with the kernels' variances as they were."""
    parameters = state.adam.parameters
    (log_excess, log_lengthscale), log_process = parameters["kernels"], parameters["process"]
    kernels = np.logaddexp(log_excess, log_process + np.log1p(-share)), log_lengthscale
    parameters = parameters | {"kernels": kernels, "process": log_process + np.log(share)}
    return state._replace(adam=Adam.start(parameters, {}))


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
    return Gaussian._make((mean, subspace.second_moment(states - mean, 1e-2)))
