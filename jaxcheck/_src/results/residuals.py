"""Quantile residuals of one response."""

from typing import NamedTuple

import numpy as np


class Residuals(NamedTuple):
    """The result of `residuals`: arrays shaped like the response, with NaN where it is masked.

    Attributes:
        values: Randomized quantile residuals; approximately uniform on (0, 1) under a true model.
        predicted: The mean of the posterior predictive replicates.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal())
        ...     numpyro.sample("y", dist.Normal(mu), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (np.linspace(-1.5, 1.5, 9),))
        >>> draws = {"mu": np.random.default_rng(0).normal(0, 10**-0.5, 4000)}  # exact posterior
        >>> jaxcheck.residuals(jax.random.key(0), model, draws).values.shape
        (9,)
    """

    values: np.ndarray
    predicted: np.ndarray
