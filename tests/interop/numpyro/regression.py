"""A regression model and small datasets for the tests of the NumPyro adapter."""

import numpy as np
import numpyro
import numpyro.distributions as dist


def regression_model(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)


TIMES = np.array([0.3, 1.1, 0.6, 0.2])
LIMITS = np.array([1.5, 0.7, 0.9, 0.4])
