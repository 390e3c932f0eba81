"""Interfaces between the estimators of p(t | θ) and the samplers of the partial posterior.

The samplers target π(θ | y) / p(t | θ) at the observed t, so they need log p(t | θ) only up to a
term that does not depend on θ. Both read it from a `FittedDensity`, which has one of two sources:

- a `SharedDensity` is fitted once for all datasets of a calibration run (importance sampling);
- a `DensityEstimator` is refitted for one dataset as the chains move (Hamiltonian Monte Carlo).

An error δ(θ) in the log density multiplies the target by exp(-δ). To first order, it changes a
tail probability by -Cov(δ(θ), 1[T is in the tail]) under the partial posterior. Each sampler
estimates that covariance for every δ in `compute_errors`, and adds its square to `mcse` squared.

Throughout, `theta` holds the unconstrained parameters that replicates do not redraw. A `point`
holds all the unconstrained parameters.
"""

from collections.abc import Callable
from typing import Protocol

from jax import Array

from jaxcheck._src.core.types import Params

# The fraction of the partial posterior's mass that may lie where the density is extrapolated.
MAX_EXTRAPOLATED_FRACTION = 0.15

# Subtracted from a sampler's log target for each unit of extrapolation. Without it, the sampler
# would concentrate at any spurious minimum of the extrapolated density.
EXTRAPOLATION_PENALTY = 4


class MapFunction(Protocol):
    """Computes `vmap(fn)(*xs)` in bounded memory."""

    def __call__[T](self, fn: Callable[..., T], /, *xs: object) -> T: ...


class FittedDensity(Protocol):
    """An estimate of p(t | θ) and of its error, valid at one dataset's observed value `t`.

    The observed value of a statistic is constant, so its density may ignore `t`.
    """

    @property
    def status(self) -> Array:
        """The status bits of the known problems with the estimate."""

    def compute_log_density(self, t: Array, theta: Array) -> Array:
        """Compute log p(t | θ), up to a term that does not depend on θ."""

    def compute_errors(self, t: Array, theta: Array) -> Array:
        """Compute a vector of independent errors δ(θ) in the log density.

        Each has the size of one standard error. The last is the error from extrapolation.
        """

    def is_extrapolated(self, t: Array, theta: Array) -> Array:
        """Return whether `(t, theta)` lies outside the region that the simulations cover."""


class SharedDensity(Protocol):
    """An estimate of p(t | θ) over the range of t and θ of a whole calibration run."""

    def select_density(self, t: Array, reference_theta: Array) -> FittedDensity:
        """Select the density of a dataset with value `t` and a posterior near `reference_theta`."""


class DensityEstimator[State](Protocol):
    """Refits a `FittedDensity` as the chains move. `State` is a pytree that holds the current fit.

    Attributes:
        initial_state: The state before the first `update_state`. It holds no fit.
        initial_status: The status bits of the problems that are known before any fit.
        is_refinable: Whether more work at the same points reduces the error.
    """

    initial_state: State
    initial_status: Array
    is_refinable: bool

    def update_state(
        self,
        key: Array,
        state: State,
        points: Array,
        added_work: Array | int,
        total_work: Array | int,
    ) -> State:
        """Fit anew around `points` if `total_work` is 0, and otherwise refine the current fit.

        Args:
            key: A random key.
            state: The current state.
            points: The positions of the chains, shaped `(num_chains, num_parameters)`.
            added_work: The units of simulation to add. The estimator defines the unit.
            total_work: The units since the last new fit, including `added_work`.
        """

    def get_density(self, state: State) -> FittedDensity:
        """Return the density that `state` holds."""

    def evaluate_observed(self, params: Params) -> Array:
        """Return the value `t` at which the density is evaluated for `params`."""

    def compute_extrapolation(self, state: State, theta: Array) -> Array:
        """Compute a measure that is 0 where the fit is valid, and grows away from that region."""

    def project_points(self, state: State, points: Array) -> Array:
        """Project `points` onto the directions along which the density varies."""

    def compute_status(self, state: State, points: Array) -> Array:
        """Test the final fit, given draws `points` from the partial posterior."""
