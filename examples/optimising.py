"""Optimising against conditioning, as a regression gains coefficients.

Forty rows are fitted and forty held out. The noise has a known sd of 1, and the coefficients are
normal with an unknown scale. Five ways of fitting are compared by their held-out error, and by what
a check of the residuals says on each half.

    python -m examples.optimising [--datasets 400] [--out figures]
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxcheck

NUM_ROWS = 40
SIZES = (1, 2, 4, 8, 16, 32, 38)
SCALES = jnp.geomspace(0.1, 1, 25)  # the prior of the coefficients' sd is uniform on these
PENALTIES = jnp.geomspace(1e-3, 1e3, 49)
NUM_DRAWS = 400


def make_regression(size):
    """Build a model with `size` coefficients. Unused columns are 0, so sizes share a program."""
    x = np.random.default_rng(0).normal(size=(2 * NUM_ROWS, SIZES[-1]))
    x = x * (np.arange(SIZES[-1]) < size)

    def sample_prior(key, x):
        scale_key, key = jax.random.split(key)
        scale = jax.random.choice(scale_key, SCALES)
        return {"beta": scale * jax.random.normal(key, x.shape[1:])}

    def simulate(key, params, x):
        return x @ params["beta"] + jax.random.normal(key, x.shape[:1])

    return jaxcheck.Model(np.zeros(2 * NUM_ROWS), simulate, inputs=(x,), sample_prior=sample_prior)


class Fits(NamedTuple):
    """Fits from (key, y, num_draws) to draws, given the SVD of the fitted rows' design.

    An optimiser repeats its one estimate.
    """

    u: jax.Array
    d: jax.Array
    vt: jax.Array

    def solve_ridge(self, y, penalty):
        return (self.d / (self.d**2 + penalty) * (y[:NUM_ROWS] @ self.u)) @ self.vt

    def compute_log_evidence(self, y):
        """Compute the log marginal likelihood of each scale."""
        variances = 1 + (SCALES[:, None] * self.d) ** 2
        return -(jnp.log(variances) + (y[:NUM_ROWS] @ self.u) ** 2 / variances).sum(1) / 2

    def maximum_likelihood(self, key, y, num_draws):
        return repeat_estimate(self.solve_ridge(y, 1e-9), num_draws)

    def penalised_likelihood(self, key, y, num_draws):
        """Fit a ridge regression, with the penalty that minimises the leave-one-out error."""

        def compute_loo_error(penalty):
            hat = self.u * (self.d**2 / (self.d**2 + penalty)) @ self.u.T
            return (((y[:NUM_ROWS] - hat @ y[:NUM_ROWS]) / (1 - jnp.diag(hat))) ** 2).sum()

        errors = jax.vmap(compute_loo_error)(PENALTIES)
        return repeat_estimate(self.solve_ridge(y, PENALTIES[errors.argmin()]), num_draws)

    def empirical_bayes(self, key, y, num_draws):
        scale = SCALES[self.compute_log_evidence(y).argmax()]
        return self.sample_given_scales(key, y, jnp.full(num_draws, scale))

    def posterior(self, key, y, num_draws):
        scale_key, key = jax.random.split(key)
        scale_indices = jax.random.categorical(
            scale_key, self.compute_log_evidence(y), shape=(num_draws,)
        )
        return self.sample_given_scales(key, y, SCALES[scale_indices])

    def sample_given_scales(self, key, y, scales):
        precisions = self.d**2 + scales[:, None] ** -2
        noise = jax.random.normal(key, precisions.shape) * precisions**0.5
        return {"beta": (self.d * (y[:NUM_ROWS] @ self.u) + noise) / precisions @ self.vt}


def repeat_estimate(beta, count):
    return {"beta": jnp.broadcast_to(beta, (count, len(beta)))}


def compute_sufficient_statistic(y, context):
    return y[:NUM_ROWS] @ context.args[0][:NUM_ROWS]


ABC = jaxcheck.ABC(compute_sufficient_statistic, num_simulations=100_000, num_kept=256)
NAMES = ("maximum_likelihood", "penalised_likelihood", "empirical_bayes", "posterior", "ABC")
CHECK_NAMES = ("fitted rows", "held-out rows")


@functools.partial(jax.jit, static_argnums=0)
def assess_fit(name, key, model, fits, datasets):
    """Return each dataset's held-out error, whether each check rejects, and the fit's status."""
    (x,) = model.inputs
    abc_key, key = jax.random.split(key)

    def assess_dataset(key, y):
        dataset_model = model.with_data(y)
        fit_key, check_key = jax.random.split(key)
        if name == "ABC":  # with one key, a batch of datasets shares the simulations
            draws, status = jaxcheck.draw_posterior(abc_key, dataset_model, NUM_DRAWS, engine=ABC)
        else:
            draws = getattr(fits, name)(fit_key, y, NUM_DRAWS)
            status = 0

        def compute_held_out_error(y):
            return ((y - x @ draws["beta"].mean(0))[NUM_ROWS:] ** 2).mean()

        fitted_error = jaxcheck.Discrepancy(
            lambda y, params: ((y - x @ params["beta"])[:NUM_ROWS] ** 2).sum()
        )
        quantities = dict(zip(CHECK_NAMES, (fitted_error, compute_held_out_error), strict=True))
        results = jaxcheck.pure_check(
            check_key, dataset_model, quantities,
            method="posterior", fit=lambda *_: draws, num_draws=NUM_DRAWS,
        )  # fmt: skip
        return (
            compute_held_out_error(y),
            [results[check].p_value <= 0.05 for check in CHECK_NAMES],
            status,
        )

    keys = jax.random.split(key, len(datasets))
    return jax.lax.map(
        lambda xs: assess_dataset(*xs), (keys, datasets), batch_size=min(len(keys), 50)
    )


def run(count, sizes=SIZES, names=NAMES):
    """Return, by fit and size, the RMS error, both rejection rates and the fraction flagged."""
    table = {name: [] for name in names}
    for size in sizes:
        model = make_regression(size)
        prior_keys, data_keys = jax.random.split(jax.random.key(size), (2, count))
        u, d, vt = np.linalg.svd(np.asarray(model.inputs[0][:NUM_ROWS], float), full_matrices=False)
        fits = Fits(u, np.where(d > 1e-6, d, 0), vt)
        true_params = jax.vmap(model.draw_prior)(prior_keys)
        datasets = jax.vmap(model.simulate, (0, 0, None))(data_keys, true_params, *model.inputs)
        for name in names:
            error, is_rejected, status = assess_fit(name, jax.random.key(0), model, fits, datasets)
            table[name].append(
                [error.mean() ** 0.5, *np.mean(is_rejected, 1), np.mean(status != 0)]
            )
    return {name: np.array(rows) for name, rows in table.items()}


def plot_results(table):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    titles = ["held-out RMS error", *(f"rejected at 5%: {name}" for name in CHECK_NAMES)]
    for i, (ax, title) in enumerate(zip(axes, titles, strict=True)):
        for (name, rows), marker in zip(table.items(), "osv^d", strict=True):
            ax.plot(SIZES, rows[:, i], marker=marker, markersize=4, label=name.replace("_", " "))
        ax.set(
            title=title,
            xlabel="coefficients",
            xscale="log",
            xticks=SIZES[:-1],
            xticklabels=SIZES[:-1],
        )
        ax.minorticks_off()
    axes[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("figures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = run(args.datasets)
    print(f"Rows: error, rejected when fitted, when held out, flagged. Columns: {SIZES}")
    for name, rows in results.items():
        print(name, rows.T.round(2), sep="\n")
    plot_results(results).savefig(args.out / "optimising.png", dpi=100)
