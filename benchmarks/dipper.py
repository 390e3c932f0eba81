"""The calibrated p-value of a capture-recapture model, as in Paganin and de Valpine (2025).

The data are the histories of 294 European dippers (Marzolin 1988), `ed.inp` in the R package
R2ucare. Survival and capture are constant, with uniform priors.

    python -m benchmarks.dipper ed.inp
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck


def compute_recapture_probabilities(params, num_occasions):
    """Compute the probability that a bird released at occasion i is next caught at j + 1."""
    lag = np.arange(num_occasions) - np.arange(num_occasions)[:, None]
    miss_probability = (params["survival"] * (1 - params["capture"])) ** np.maximum(lag, 0)
    return (lag >= 0) * miss_probability * params["survival"] * params["capture"]


def compute_m_array(y):
    """Count the first recaptures by pair of occasions, and the releases by occasion."""
    cumulative_captures = y.cumsum(1)
    is_next = cumulative_captures[:, None, 1:] - cumulative_captures[:, :-1, None] == 1
    return (y[:, :-1, None] * y[:, None, 1:] * is_next).sum(0), y[:, :-1].sum(0)


def simulate(key, params, since_marking):
    survival_uniform, capture_uniform = jax.random.uniform(key, (2, *since_marking.shape))
    is_alive = ((survival_uniform > params["survival"]) & (since_marking > 0)).cumsum(1) == 0
    is_recaptured = (since_marking > 0) & is_alive & (capture_uniform < params["capture"])
    return 1 * ((since_marking == 0) | is_recaptured)


def log_likelihood(y, params, _):
    counts, released = compute_m_array(y)
    p = compute_recapture_probabilities(params, len(counts))
    never_recaptured = (released - counts.sum(1)) * jnp.log1p(-p.sum(1))
    return (counts * jnp.log(p + np.tri(len(p), k=-1))).sum(1) + never_recaptured


def freeman_tukey(y, params):
    counts, released = compute_m_array(y)
    expected = released[:, None] * compute_recapture_probabilities(params, len(counts))
    return ((counts**0.5 - expected**0.5) ** 2).sum()


if __name__ == "__main__":
    histories = np.array([list(x) for x in np.loadtxt(sys.argv[1], str, usecols=0)], int)
    model = jaxcheck.Model(
        histories,
        simulate,
        inputs=(np.arange(histories.shape[1]) - histories.argmax(1)[:, None],),
        log_prior=lambda params, _: 0.0,
        log_likelihood=log_likelihood,
        supports={"survival": "unit_interval", "capture": "unit_interval"},
        shapes={"survival": (), "capture": ()},
    )
    discrepancy = jaxcheck.Discrepancy(freeman_tukey)
    print(jaxcheck.check(jax.random.key(0), model, discrepancy, num_refits=2000, num_draws=40_000))
