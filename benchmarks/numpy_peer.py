"""The study in NumPy, on every core, and the parts that the other peers share with it.

Every peer uses two facts that jaxcheck is not told: the mean and variance of the data are
sufficient, and a replicate's sum of squares does not depend on mu, so it serves both p-values.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# The proposal's standard deviation over the posterior's; it covers the partial posterior's tails.
PROPOSAL_SCALE = 1.3


def get_core_count():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run_on_all_cores(fill, study, num_datasets, num_draws, seed, *, chunk_size):
    """Return datasets and their two p-values, which `fill` writes one chunk at a time."""
    datasets = np.empty((num_datasets, study.n))
    p = np.empty((num_datasets, 2))

    def fill_chunk(start):
        rows = slice(start, start + chunk_size)
        rng = np.random.Generator(np.random.SFC64([seed, start]))
        fill(rng, study, num_draws, datasets[rows], p[rows])

    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(fill_chunk, range(0, num_datasets, chunk_size)))
    return datasets, p


def compute_p_values(xp, study, y, z, replicated):
    """Compute both upper tails from standard normals `z` and chi-squares shaped (..., draws)."""
    mean = y.mean(-1, keepdims=True)
    within_squares = study.n * y.var(-1, keepdims=True)
    posterior_mean = study.posterior_mean(y)[..., None]
    replicated = replicated * study.sigma**2
    mu = posterior_mean + study.posterior_sd * z
    posterior = (replicated >= within_squares + study.n * (mu - mean) ** 2).mean(-1)
    mu = posterior_mean + PROPOSAL_SCALE * study.posterior_sd * z
    squares = within_squares + study.n * (mu - mean) ** 2
    prior_squares = ((mu - study.prior_mean) / study.prior_sd) ** 2
    weights = xp.exp((z**2 - prior_squares - study.n * xp.log(squares / within_squares)) / 2)
    partial = (weights * (replicated >= squares)).sum(-1) / weights.sum(-1)
    return xp.stack([posterior, partial], -1)


def run(study, num_datasets, num_draws, seed):
    return run_on_all_cores(_fill_chunk, study, num_datasets, num_draws, seed, chunk_size=64)


def _fill_chunk(rng, study, num_draws, datasets, p):
    mu = rng.normal(study.prior_mean, study.prior_sd, (len(datasets), 1))
    datasets[:] = rng.normal(mu, study.sigma, datasets.shape)
    z = rng.standard_normal((len(datasets), num_draws), np.float32)
    noise = rng.standard_normal((study.n, *z.shape), np.float32)
    chi_squares = np.einsum("idj,idj->dj", noise, noise)
    p[:] = compute_p_values(np, study, datasets.astype(np.float32), z, chi_squares)
