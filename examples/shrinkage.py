"""Soft against hard shrinkage of noisy 20-part compositions.

Each of 60 branches has 19 log-ratios, measured with noise of a known sd. Most of their true
variance lies in two directions. A trait of each branch depends on one contrast of its log-ratios,
with a slope that all branches share: that is of interest, and the compositions are a nuisance.

    python -m examples.shrinkage [--datasets 200] [--out figures]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jaxcheck

NUM_BRANCHES = 60
NUM_RATIOS = 19
NUM_COMPONENTS = 2
NOISE_SD = 0.3
TRAIT_NOISE_SD = 0.15
SLOPE = 1.0
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(NUM_RATIOS, NUM_RATIOS)))[0]
CONTRAST = (0.3 * AXES[0] + 0.3 * AXES[1] + 0.22 * AXES[2:].sum(0)).astype(np.float32)
MINOR_SDS = {"some": 0.18, "none": 0.0}  # in each of the other 17 directions
NUM_WARMUP = 200
NUM_DRAWS = 600


class Estimate(NamedTuple):
    """The log-ratios; the slope with its 95% interval; the covariance between branches."""

    ratios: jax.Array
    slope: jax.Array
    interval: jax.Array
    covariance: jax.Array


class GibbsState(NamedTuple):
    """The log-ratios, and the scale of the inverse Wishart prior of their covariance."""

    ratios: jax.Array
    scale: jax.Array


def simulate(key, minor_sd):
    """Simulate the true log-ratios, the measured ones, and the trait."""
    ratio_key, noise_key, trait_key = jax.random.split(key, 3)
    sds = jnp.array([1.2, 0.8, *[minor_sd] * (NUM_RATIOS - NUM_COMPONENTS)])
    x = jax.random.normal(ratio_key, (NUM_BRANCHES, NUM_RATIOS)) * sds @ AXES
    trait = SLOPE * x @ CONTRAST + TRAIT_NOISE_SD * jax.random.normal(trait_key, (NUM_BRANCHES,))
    z = x + NOISE_SD * jax.random.normal(noise_key, x.shape)
    return x, z, trait


def estimate_plugin_slope(x, trait, covariance):
    """Fit the least-squares slope, as if the estimated log-ratios were the true ones."""
    u = (x - x.mean(0)) @ CONTRAST
    v = trait - trait.mean()
    slope = u @ v / (u @ u)
    error = jnp.sqrt(((v - slope * u) ** 2).sum() / (NUM_BRANCHES - 2) / (u @ u))
    interval = slope + error * stats.t.ppf([0.025, 0.975], NUM_BRANCHES - 2)
    return Estimate(x, slope, interval, covariance)


def no_shrinkage(key, z, trait):
    return estimate_plugin_slope(z, trait, jnp.cov(z.T))


def truncation(key, z, trait):
    variances, vectors = jnp.linalg.eigh(jnp.cov(z.T))
    components = vectors[:, -NUM_COMPONENTS:]
    variances = variances[-NUM_COMPONENTS:] - NOISE_SD**2
    x = z.mean(0) + (z - z.mean(0)) @ components @ components.T
    return estimate_plugin_slope(x, trait, components * variances @ components.T)


def trace_penalty(key, z, trait):
    """A penalty on the trace of the scatter matrix shrinks alike in every direction.

    Its weight is that of the least estimated squared error, as in James and Stein's estimator.
    """
    variance = z.var(0, ddof=1).mean()
    x = z.mean(0) + (1 - NOISE_SD**2 / variance) * (z - z.mean(0))
    return estimate_plugin_slope(x, trait, (variance - NOISE_SD**2) * jnp.eye(NUM_RATIOS))


def hierarchical(key, z, trait):
    """Gibbs sampling of the joint posterior, under a multivariate normal prior of the log-ratios.

    Its covariance is inverse Wishart, around a multiple of the identity that is itself unknown.
    """
    identity = jnp.eye(NUM_RATIOS)
    degrees_of_freedom = NUM_RATIOS + 2

    def run_gibbs_sweep(state, key):
        x, scale = state
        keys = jax.random.split(key, 6)
        centred_ratios = x - x.mean(0)
        scatter = scale * identity + centred_ratios.T @ centred_ratios
        wishart_root = jnp.linalg.cholesky(jnp.linalg.inv(scatter))
        wishart = (
            jax.random.normal(keys[0], (degrees_of_freedom + NUM_BRANCHES - 1, NUM_RATIOS))
            @ wishart_root.T
        )
        precision = wishart.T @ wishart
        covariance = jnp.linalg.inv(precision)
        mean = jax.random.multivariate_normal(keys[1], x.mean(0), covariance / NUM_BRANCHES)
        scale = (
            2
            * jax.random.gamma(keys[2], degrees_of_freedom * NUM_RATIOS / 2 + 0.5)
            / jnp.trace(precision)
        )

        design = jnp.stack([jnp.ones(NUM_BRANCHES), x @ CONTRAST], 1)
        inverse_gram = jnp.linalg.inv(design.T @ design)
        intercept, slope = jax.random.multivariate_normal(
            keys[3], inverse_gram @ design.T @ trait, TRAIT_NOISE_SD**2 * inverse_gram
        )
        weights = slope * CONTRAST / TRAIT_NOISE_SD
        conditional_covariance = jnp.linalg.inv(
            precision + identity / NOISE_SD**2 + jnp.outer(weights, weights)
        )
        information = (
            precision @ mean
            + z / NOISE_SD**2
            + jnp.outer(trait - intercept, weights) / TRAIT_NOISE_SD
        )
        conditional_mean = information @ conditional_covariance
        noise = jax.random.normal(keys[4], z.shape) @ jnp.linalg.cholesky(conditional_covariance).T
        return GibbsState(conditional_mean + noise, scale), (conditional_mean, slope, covariance)

    initial_state = GibbsState(z, jnp.float32(0.1))
    _, chain = jax.lax.scan(
        run_gibbs_sweep, initial_state, jax.random.split(key, NUM_WARMUP + NUM_DRAWS)
    )
    x, slopes, covariances = (values[NUM_WARMUP:] for values in chain)
    interval = jnp.quantile(slopes, jnp.array([0.025, 0.975]))
    return Estimate(x.mean(0), slopes.mean(), interval, covariances.mean(0))


METHODS = (no_shrinkage, truncation, trace_penalty, hierarchical)


def simulate_new_branches(key, params, mean, covariance_root):
    signal, noise = jax.random.normal(key, (2, NUM_BRANCHES, NUM_RATIOS))
    return mean + signal @ covariance_root.T + NOISE_SD * noise


def minor_variance(z):
    """The variance outside the first principal components."""
    return jnp.linalg.eigvalsh(jnp.cov(z.T))[:-NUM_COMPONENTS].sum()


def compute_rejection_rate(key, z, covariances):
    """Compute the fraction of datasets whose estimate fails a check of `minor_variance`."""
    variances, vectors = np.linalg.eigh(covariances)
    roots = vectors * np.sqrt(variances.clip(0))[:, None]
    models = [
        jaxcheck.Model(y, simulate_new_branches, inputs=(y.mean(0), covariance_root))
        for y, covariance_root in zip(np.asarray(z), roots, strict=True)
    ]
    table = jaxcheck.check_many(
        key, models, [minor_variance], "classic", num_draws=500, progress=False
    )
    return np.mean(table["p_value"] <= 0.05)


def run(count, minor_sd, methods=METHODS):
    data_keys, fit_keys = jax.random.split(jax.random.key(0), (2, count))
    x, z, trait = jax.vmap(simulate, (0, None))(data_keys, minor_sd)
    rows = {}
    for method in methods:
        estimates = jax.lax.map(lambda xs, method=method: method(*xs), (fit_keys, z, trait))
        low, high = estimates.interval.T
        rows[method.__name__.replace("_", " ")] = {
            "RMS error of the log-ratios": ((estimates.ratios - x) ** 2).mean() ** 0.5,
            # Stein's identity: the covariance of a fit with the noise counts its parameters.
            "effective parameters": ((estimates.ratios - x) * (z - x)).sum() / NOISE_SD**2 / count,
            "bias of the slope": estimates.slope.mean() - SLOPE,
            "RMS error of the slope": ((estimates.slope - SLOPE) ** 2).mean() ** 0.5,
            "coverage of 95% intervals": ((low < SLOPE) & (high > SLOPE)).mean(),
            "rejected at 5%": compute_rejection_rate(jax.random.key(1), z, estimates.covariance),
        }
    return rows


def plot_results(results):
    figure, axes = plt.subplots(2, 3, figsize=(11, 5), sharey=True, layout="constrained")
    for offset, (scenario, rows) in zip((-0.2, 0.2), results.items(), strict=True):
        for ax, metric in zip(axes.flat, rows["truncation"], strict=True):
            values = [row[metric] for row in rows.values()]
            ax.barh(np.arange(len(rows)) + offset, values, 0.4, label=f"minor variance: {scenario}")
            ax.set(title=metric, yticks=range(len(rows)), yticklabels=list(rows))
    axes[0, 0].invert_yaxis()
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("figures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = {scenario: run(args.datasets, sd) for scenario, sd in MINOR_SDS.items()}
    for scenario, rows in results.items():
        for name, row in rows.items():
            print(f"{scenario}, {name}:", "; ".join(f"{k} {x:.3g}" for k, x in row.items()))
    plot_results(results).savefig(args.out / "shrinkage.png", dpi=100)
