"""Markov chains with a known autocorrelation."""

import numpy as np
from scipy import signal


def simulate_autoregression(rho, shape, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape) * np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise)
