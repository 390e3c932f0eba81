"""The study in Numba, on every core.

`Generator` objects and threads draw normals several times faster than `prange` with
`np.random.normal`, so that is how these are written.
"""

import math

import numba
import numpy as np

from benchmarks.numpy_peer import PROPOSAL_SCALE, run_on_all_cores

_BLOCK_SIZE = 256
_PROPOSAL_DOF = 3
compile_kernel = numba.njit(nogil=True, fastmath=True, error_model="numpy")


def independent(study, num_datasets, num_draws, seed):
    """Run the study with independent noise for every dataset."""
    return run_on_all_cores(
        _fill_independent, study, num_datasets, num_draws, seed, chunk_size=4096
    )


def shared(study, num_datasets, num_draws, seed):
    """Run jaxcheck's algorithm: a Student t proposal, and noise shared within each block."""
    return run_on_all_cores(
        _fill_shared, study, num_datasets, num_draws, seed, chunk_size=_BLOCK_SIZE
    )


@compile_kernel
def _fill_independent(rng, settings, num_draws, datasets, p):
    n, sigma, prior_mean, prior_sd = settings
    sd = (n / sigma**2 + prior_sd**-2) ** -0.5
    for index, y in enumerate(datasets):
        mu = rng.normal(prior_mean, prior_sd)
        for i in range(n):
            y[i] = mu + sigma * rng.standard_normal()
        mean = y.mean()
        within_squares = n * y.var()
        posterior_mean = sd**2 * (n * mean / sigma**2 + prior_mean / prior_sd**2)
        exceedance_count = 0
        tail_weight = 0.0
        total_weight = 0.0
        for _ in range(num_draws):
            replicated = 0.0
            for _ in range(n):
                replicated += rng.standard_normal() ** 2
            z = rng.standard_normal()
            exceedance_count += (
                replicated * sigma**2 >= within_squares + n * (posterior_mean + sd * z - mean) ** 2
            )
            mu = posterior_mean + PROPOSAL_SCALE * sd * z
            squares = within_squares + n * (mu - mean) ** 2
            prior_squares = ((mu - prior_mean) / prior_sd) ** 2
            weight = math.exp((z * z - prior_squares - n * math.log(squares / within_squares)) / 2)
            total_weight += weight
            tail_weight += weight * (replicated * sigma**2 >= squares)
        p[index, 0] = exceedance_count / num_draws
        p[index, 1] = tail_weight / total_weight


@compile_kernel
def _fill_sums_of_squares(y, mu, noise, sigma, observed, replicated):
    """Write the sums of squares about each draw, for the data and for a replicate."""
    observed[:] = 0
    replicated[:] = 0
    for i in range(len(y)):
        value = np.float32(y[i])
        for j in range(len(mu)):
            observed[j] += (value - mu[j]) ** 2
            replicated[j] += (mu[j] + sigma * noise[i, j] - mu[j]) ** 2


@compile_kernel
def _fill_shared(rng, settings, num_draws, datasets, p):
    n, sigma, prior_mean, prior_sd = settings
    float32 = np.float32
    sd = (n / sigma**2 + prior_sd**-2) ** -0.5
    noise = rng.standard_normal((n, num_draws)).astype(float32)
    z = rng.standard_normal(num_draws).astype(float32)
    t = rng.standard_t(_PROPOSAL_DOF, num_draws).astype(float32)
    log_proposal = (-(_PROPOSAL_DOF + 1) / 2 * np.log1p(t**2 / _PROPOSAL_DOF)).astype(float32)
    mu = np.empty_like(z)
    observed = np.empty_like(z)
    replicated = np.empty_like(z)
    for index, y in enumerate(datasets):
        true_mu = rng.normal(prior_mean, prior_sd)
        for i in range(n):
            y[i] = true_mu + sigma * rng.standard_normal()
        posterior_mean = float32(sd**2 * (y.sum() / sigma**2 + prior_mean / prior_sd**2))
        for j in range(num_draws):
            mu[j] = posterior_mean + float32(sd) * z[j]
        _fill_sums_of_squares(y, mu, noise, float32(sigma), observed, replicated)
        exceedance_count = 0
        for j in range(num_draws):
            exceedance_count += replicated[j] >= observed[j]

        within_squares = float32(n * y.var())
        scale = float32((n / y.var() + prior_sd**-2) ** -0.5)
        for j in range(num_draws):
            mu[j] = posterior_mean + scale * t[j]
        _fill_sums_of_squares(y, mu, noise, float32(sigma), observed, replicated)
        tail_weight = float32(0)
        total_weight = float32(0)
        for j in range(num_draws):
            prior_squares = ((mu[j] - float32(prior_mean)) / float32(prior_sd)) ** 2
            log_target = -float32(0.5) * (
                prior_squares + float32(n) * math.log(observed[j] / within_squares)
            )
            weight = math.exp(log_target - log_proposal[j])
            total_weight += weight
            tail_weight += weight if replicated[j] >= observed[j] else float32(0)
        p[index, 0] = exceedance_count / num_draws
        p[index, 1] = tail_weight / total_weight
