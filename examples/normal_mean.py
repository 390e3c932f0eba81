"""The normal-mean study: how far from uniform are posterior and partial posterior p-values?

It follows Sebastian Nowozin's post "Bayesian P-Values". Ten observations come from N(mu, 1), with
mu ~ N(0, 10²), and the discrepancy is an increasing function of S = sum((y - mu)²). The partial
posterior depends on which function: the post takes minus the likelihood, and log S is exactly
calibrated.

    python examples/normal_mean.py [--datasets 1000000] [--out figures]
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import Partial

import jaxcheck

N = 10
PRIOR_SD = 10.0
TRUE_MU = 4.5
METHODS = ("posterior", "partial")


def normal_mean(y):
    mu = numpyro.sample("mu", dist.Normal(0, PRIOR_SD))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def fit(key, y, num_draws):
    variance = 1 / (N + PRIOR_SD**-2)
    return {"mu": variance * y.sum() + variance**0.5 * jax.random.normal(key, (num_draws,))}


def compute_sum_of_squares(y, params):
    return ((y - params["mu"]) ** 2).sum()


# S is a chi-square. Each density is that of T, Jacobian included, up to a constant.
SCALES = {
    "T = −likelihood (the post's scale)": jaxcheck.Discrepancy(
        lambda y, params: -jnp.exp(-compute_sum_of_squares(y, params) / 2),
        log_density=lambda t, params: (N / 2 - 1) * jnp.log(-jnp.log(-t)),
    ),
    "T = log S": jaxcheck.Discrepancy(
        lambda y, params: jnp.log(compute_sum_of_squares(y, params)),
        log_density=lambda t, params: N / 2 * t - jnp.exp(t) / 2,
    ),
}


def sample_normal_data(sd, key):
    return TRUE_MU + sd * jax.random.normal(key, (N,))


def make_panels(num_rows=1):
    return plt.subplots(
        num_rows, 2, figsize=(9, 0.6 + 2.8 * num_rows), sharey="row", layout="constrained"
    )


def plot_posteriors(key, model):
    """Plot both posteriors for one dataset, on a grid."""
    y = sample_normal_data(1.0, key)
    grid = y.mean() + jnp.linspace(-1.5, 1.5, 601)
    log_joint = jax.vmap(model.with_data(y).log_joint)({"mu": grid})
    figure, axes = make_panels()
    for ax, (title, discrepancy) in zip(axes, SCALES.items(), strict=True):
        observed = jax.vmap(discrepancy.fn, (None, 0))(y, {"mu": grid})
        log_partial = log_joint - discrepancy.log_density(observed, None)
        for label, log_density in zip(METHODS, [log_joint, log_partial], strict=True):
            ax.plot(grid, jax.nn.softmax(log_density) / (grid[1] - grid[0]), label=label)
        ax.axvline(TRUE_MU, color="0.5", linewidth=0.8, linestyle="--", label="true μ")
        ax.set(title=title, xlabel="μ", ylabel="density")
        ax.legend(frameon=False)
    return figure


def plot_histograms(key, model, num_datasets):
    """Plot the p-values of datasets from the prior predictive."""
    figure, axes = make_panels(num_rows=2)
    for (histogram_ax, ecdf_ax), (title, discrepancy) in zip(axes.T, SCALES.items(), strict=True):
        start_time = time.perf_counter()
        run = jaxcheck.calibrate(key, model, discrepancy, METHODS, num_datasets, fit)
        print(f"{title}, {time.perf_counter() - start_time:.1f} s with compilation\n{run}\n")
        jaxcheck.plots.histogram(run, bins=40, ax=histogram_ax).set_title(title)
        jaxcheck.plots.ecdf_difference(run, ax=ecdf_ax)
    return figure


def plot_means(key, model, num_points):
    """Plot the mean p-value of 1,000 datasets whose standard deviation is not the model's 1."""
    sds = np.linspace(0.05, 2, num_points)
    figure, axes = make_panels()
    for ax, (title, discrepancy) in zip(axes, SCALES.items(), strict=True):
        # A Partial's arguments are data, so the runs share one compilation.
        sources = [Partial(sample_normal_data, sd) for sd in sds]
        runs = [
            jaxcheck.calibrate(
                key, model, discrepancy, METHODS, 1000, fit, data_from=source, progress=False
            )
            for source in sources
        ]
        for color, method in zip(["C0", "C1"], METHODS, strict=True):
            for tail, style in [("upper", "-"), ("lower", "--")]:
                means = [run.mean(method, tail).value for run in runs]
                ax.plot(sds, means, style, color=color, label=f"{method}, {tail} tail")
        ax.set(title=title, xlabel="standard deviation of the data", ylabel="mean p-value")
        ax.legend(frameon=False, fontsize="small", loc="center left")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=1_000_000)
    parser.add_argument("--points", type=int, default=40, help="on each curve of means")
    parser.add_argument("--out", type=Path, default=Path("figures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    key = jax.random.key(0)
    model = jaxcheck.from_numpyro(normal_mean, model_args=(np.zeros(N),))
    plot_histograms(key, model, args.datasets).savefig(args.out / "histograms.png", dpi=110)
    plot_posteriors(key, model).savefig(args.out / "posteriors.png", dpi=110)
    plot_means(key, model, args.points).savefig(args.out / "mean_p_values.png", dpi=110)
    print(f"Wrote three figures to {args.out}")


if __name__ == "__main__":
    main()
