"""A model in Equinox that reuses the suite's training loop: a GRU that predicts the next step."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import latentbench as lb
from latentbench.models import training
from latentbench.models.scaling import Scaling


class Network(eqx.Module):
    cell: eqx.nn.GRUCell
    readout: eqx.nn.Linear
    log_sd: jax.Array

    def advance(self, state, value, drive):
        """Take in one step. Where a value is missing, the network's own prediction stands in."""
        value = jnp.where(jnp.isnan(value), self.readout(state), value)
        return self.cell(jnp.concatenate([value, drive]), state)

    def states(self, values, inputs):
        """The state that predicts each step of one sequence."""

        def step(state, taken):
            return self.advance(state, *taken), state

        return jax.lax.scan(step, jnp.zeros(self.cell.hidden_size), (values, inputs))[1]


def loss(parameters, data, clock, key):
    """The negative log-likelihood of the observed values. Padding counts as missing."""
    network, (values, inputs) = parameters["network"], data
    predicted = jax.vmap(jax.vmap(network.readout))(jax.vmap(network.states)(values, inputs))
    seen, log_sd = ~jnp.isnan(values), network.log_sd[None, None]
    errors = (jnp.nan_to_num(values) - predicted) * jnp.exp(-log_sd)
    return jnp.sum(seen * (errors**2 / 2 + log_sd)) / seen.sum()


@lb.register_model("gru")
@dataclasses.dataclass(frozen=True)
class GRU:
    """A recurrent network that predicts the next step, and forecasts by sampling."""

    width: int = 16
    rate: float = 1e-2
    steps: int = 500
    grid: ClassVar = {"width": (8, 16, 32), "rate": (1e-3, 1e-2)}

    def fit(self, problem: lb.Problem, *, key) -> Fitted:
        scaling = Scaling.fit(problem.train)
        train = scaling.apply(problem.train.trimmed())
        outputs, inputs = train.flat.shape[2], train.inputs.shape[2]
        cell_key, readout_key, training_key = jax.random.split(key, 3)
        network = Network(
            eqx.nn.GRUCell(outputs + inputs, self.width, key=cell_key),
            eqx.nn.Linear(self.width, outputs, key=readout_key),
            jnp.zeros(outputs),
        )
        trained = training.train(
            loss,
            {"network": network},
            (train.flat, train.inputs),
            rules={"network": training.Rule(training.plateau(self.rate))},
            steps=training.steps_for(self.steps, problem.budget),
            key=training_key,
            progress=problem.progress,
        )
        return Fitted(trained["network"], scaling)


@dataclasses.dataclass(frozen=True)
class Fitted:
    network: Network
    scaling: Scaling

    def forecast(self, past: lb.Sequences, inputs, *, samples: int, key) -> lb.Forecast:
        past, inputs = self.scaling.apply(past), self.scaling.inputs(inputs)
        keys = jax.random.split(key, (samples, len(past)))
        means = sample(self.network, past.flat, past.inputs, past.lengths, inputs, keys)
        return self.scaling.forecast(means, np.exp(2 * np.asarray(self.network.log_sd)))


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, None, None, None, 0))
@eqx.filter_vmap(in_axes=(None, 0, 0, 0, 0, 0))
def sample(network, values, inputs, length, future_inputs, key):
    """The means along one sampled future of one sequence."""

    def step(carry, taken):
        drive, noise = taken
        state = network.advance(*carry, drive)
        mean = network.readout(state)
        return (state, mean + jnp.exp(network.log_sd) * noise), mean

    last = network.states(values, inputs)[length - 1], values[length - 1]
    noises = jax.random.normal(key, (len(future_inputs), values.shape[1]))
    return jax.lax.scan(step, last, (future_inputs, noises))[1]
