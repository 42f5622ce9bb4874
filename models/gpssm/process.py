"""The sparse Gaussian process over the transition function.

Axes: D state components, each with a kernel of its own; E = D + U coordinates of a point
z = [x, c]; M inducing points, shared by the components; B trajectories.

With L = chol(k(Z, Z) + jitter I), the inducing values are u = m(Z) + L w, where p(w) = N(0, I) and
q(w) = N(mean, root root').
"""

import dataclasses

import equinox as eqx
import gpjax
import jax
import jax.numpy as jnp
from gpjax.parameters import Real
from jaxtyping import Array, Float

JITTER = 1e-6
KERNELS = {
    "rbf": gpjax.kernels.RBF,
    "matern32": gpjax.kernels.Matern32,
    "matern52": gpjax.kernels.Matern52,
}


class Affine(gpjax.mean_functions.AbstractMeanFunction):
    """m(z) = weights [z, 1]. The zero and identity means are this with fixed weights."""

    weights: Float[Array, "D E+1"]

    def __call__(self, x: Float[Array, "n E"]) -> Float[Array, "n D"]:
        return x @ self.weights[:, :-1].T + self.weights[None, :, -1]


class Prior(eqx.Module):
    """The kernels and the inducing points."""

    kernel: str = eqx.field(static=True)
    log_variance: Float[Array, " D"]
    log_lengthscale: Float[Array, "D E"]
    inducing: Float[Array, "M E"]

    def covariance(self, a: Float[Array, "n E"], b: Float[Array, "m E"]) -> Float[Array, "D n m"]:
        def component(variance: Array, lengthscale: Array) -> Array:
            kernel = KERNELS[self.kernel](lengthscale=Real(lengthscale), variance=Real(variance))
            return kernel.cross_covariance(a, b)

        return jax.vmap(component)(jnp.exp(self.log_variance), jnp.exp(self.log_lengthscale))

    def whitener(self) -> Float[Array, "D M M"]:
        """The inverse of L."""
        gram = self.covariance(self.inducing, self.inducing)
        return inverse_cholesky(gram + JITTER * jnp.eye(len(self.inducing))[None])


class Moments(eqx.Module):
    """Some Gaussian over f: mean m(z) + k' weights and covariance k(z, z') - k' shrinkage k.

    Here k = k(Z, z). The weights are one set for all trajectories, or one set for each.
    """

    prior: Prior
    mean_function: Affine
    weights: Float[Array, "D M #B"]
    shrinkage: Float[Array, "D M M"]

    def __call__(self, z: Float[Array, "B E"]) -> tuple[Float[Array, "B D"], Float[Array, "B D"]]:
        """The mean and variance of f(z)."""
        k = self.prior.covariance(self.prior.inducing, z)
        explained = jnp.sum(k * (self.shrinkage @ k), axis=1)
        variance = jnp.exp(self.prior.log_variance)[:, None] - explained
        return self.mean_function(z) + jnp.sum(k * self.weights, axis=1).T, jnp.abs(variance).T


class SparseGP(eqx.Module):
    """q(f), the prior conditioned on u and averaged over q(u)."""

    prior: Prior
    mean_function: Affine
    mean: Float[Array, "D M"]
    root: Float[Array, "D M M"]
    #: `prior.whitener()`, kept so that a step factorises each Gram matrix once.
    whitener: Float[Array, "D M M"]

    @staticmethod
    def regression(
        prior: Prior,
        mean_function: Affine,
        points: Float[Array, "n E"],
        residuals: Float[Array, "n D"],
        noise: Float[Array, " D"],
    ) -> SparseGP:
        """The best q(u) given noisy values of f − m at known points (Titsias 2009)."""
        whitener = prior.whitener()
        features = whitener @ prior.covariance(prior.inducing, points)
        scaled = features / noise[:, None, None]
        root = inverse_cholesky(jnp.eye(len(prior.inducing))[None] + scaled @ features.mT).mT
        mean = root @ (root.mT @ (scaled @ residuals.T[..., None]))
        return SparseGP(prior, mean_function, mean[..., 0], root, whitener)

    def marginal(self) -> Moments:
        """f with u integrated out."""
        spread = self.root.mT @ self.whitener
        shrinkage = self.whitener.mT @ self.whitener - spread.mT @ spread
        weights = self.whitener.mT @ self.mean[..., None]
        return Moments(self.prior, self.mean_function, weights, shrinkage)

    def given_draws(self, noise: Float[Array, "D M B"]) -> Moments:
        """f given one draw of u for each trajectory."""
        weights = self.whitener.mT @ (self.mean[..., None] + self.root @ noise)
        return Moments(self.prior, self.mean_function, weights, self.whitener.mT @ self.whitener)

    def kl(self) -> Float[Array, ""]:
        """KL(q(u) || p(u)), for a triangular root."""
        squares = jnp.sum(self.root**2) + jnp.sum(self.mean**2) - self.mean.size
        return squares / 2 - jnp.log(jnp.diagonal(self.root, axis1=1, axis2=2)).sum()

    def under(self, prior: Prior) -> SparseGP:
        """The same posterior mean function, as nearly as another prior can express it.

        With w held instead, any change of a lengthscale would move f far more than the data allow.
        """
        weights = self.whitener.mT @ self.mean[..., None]
        values = self.prior.covariance(prior.inducing, self.prior.inducing) @ weights
        whitener = prior.whitener()
        mean = (whitener @ (values + JITTER * weights))[..., 0]
        return dataclasses.replace(self, prior=prior, mean=mean, whitener=whitener)


def inverse_cholesky(matrices: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    chol = jnp.linalg.cholesky(matrices)
    eye = jnp.broadcast_to(jnp.eye(chol.shape[-1]), chol.shape)
    return jax.scipy.linalg.solve_triangular(chol, eye, lower=True)
