"""Data outside a site's support raise; data on its boundary, masked or rounded do not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform
from scipy import stats

import jaxcheck

TOTALS = np.array([3, 5, 4])


def build_model(create_distribution, y, **options):
    def model(y):
        numpyro.sample(
            "y", create_distribution(numpyro.sample("p", dist.Beta(2, 2))), obs=y, **options
        )

    return jaxcheck.from_numpyro(model, (np.array(y),))


def create_mixture(p):
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.stack([p, 1 - p])), dist.LogNormal(jnp.arange(2.0))
    )


def create_percentage(p):
    return dist.TransformedDistribution(dist.Beta(p, 2.0), AffineTransform(0.0, 100.0))


def create_logit_normal(p):
    return dist.TransformedDistribution(dist.Normal(p), SigmoidTransform())


@pytest.mark.parametrize(
    ("create_distribution", "y", "message"),
    [
        (lambda p: dist.Binomial(TOTALS, p), [1, 0.4, 0], r"\[0, 5\]: row 1 is 0.4.*proportions"),
        (lambda p: dist.Binomial(TOTALS, p), [1, 5, 5], r"\[0, 4\]: row 2 is 5.*total_count"),
        (lambda p: dist.VonMises(0.0, p), [0.1, 3, 6], "row 2 is 6.*radians"),
        (dist.Poisson, [1, -1, 2], "row 1 is -1.*obs_mask"),
        (dist.Bernoulli, [1, 2, 1], "row 1 is 2.*from 0 to 1"),
        (lambda p: dist.Categorical(logits=p * jnp.arange(3)), [1, 2, 3], "row 2.*from 0 to 2"),
        (lambda p: dist.Beta(p, 2.0), [0.2, 1, 0.5], r"\(0, 1\): row 1 is 1"),
        (dist.LogNormal, [1.0, 0, 2], r"\(0, inf\): row 1 is 0"),
        (
            lambda p: dist.Multinomial(4, jnp.stack([p, 1 - p])),
            [[1, 3], [2, 1]],
            r"sum of 4: row 1 is \[2 1\]",
        ),
        (lambda p: dist.Dirichlet(p * jnp.ones(2)), [[0.5, 0.5], [0.4, 0.5]], "row 1.*divide"),
        (lambda p: dist.TruncatedNormal(p, low=0.0, high=2.0), [0, 2, 2.1], "row 2"),
        (lambda p: dist.ZeroInflatedPoisson(p, 2.0), [0, 1.5, 2], "row 1"),
        (lambda p: dist.Uniform(0.0, p), [7, -0.1, 2], "row 1"),
        (lambda p: dist.Pareto(p, 2.0), [0.01, 0, 2], "row 1"),
        (create_mixture, [1.0, 0, 2], "row 1"),
        (create_percentage, [1.0, 150, 2], r"\(0, 100\): row 1"),
        (create_logit_normal, [1e-9, 0, 0.5], r"\(0, 1\): row 1"),
    ],
)
def test_from_numpyro_rejects_data_outside_support(create_distribution, y, message):
    with pytest.raises(ValueError, match=f"site 'y' are outside the support.*{message}"):
        build_model(create_distribution, y)


@pytest.mark.parametrize(
    ("create_distribution", "y", "reference"),
    [
        (dist.Poisson, [1.0, 0, 3], stats.poisson(0.5).logpmf),
        (dist.Bernoulli, [True, False, True], stats.bernoulli(0.5).logpmf),
        (dist.Exponential, [0.0, 1, 2], stats.expon(0, 2).logpdf),
        (dist.HalfNormal, [0.0, 1, 2], stats.halfnorm(0, 0.5).logpdf),
        (lambda p: dist.Gamma(1.0, p), [0.0, 1, 2], stats.expon(0, 2).logpdf),
        (lambda p: dist.Pareto(0.3, p), [0.3, 1, 2], stats.pareto(0.5, 0, 0.3).logpdf),
        (lambda p: dist.Pareto(p / 0.5, 2.0), [1.5, 1, 2], stats.pareto(2).logpdf),
        (lambda p: dist.Uniform(0.0, p**-6), [0.0, 60, 2], stats.uniform(0, 64).logpdf),
        (lambda p: dist.VonMises(0.0, p), [np.pi, -np.pi, 0], stats.vonmises(0.5).logpdf),
        (
            lambda p: dist.Dirichlet(p * jnp.full(3, 2)),
            [[0.333333, 0.333333, 0.333332], [0.1, 0.2, 0.7]],
            lambda y: np.log([2, 2]),
        ),
    ],
)
def test_from_numpyro_accepts_boundary_and_rounded_data(create_distribution, y, reference):
    log_likelihood = build_model(create_distribution, y).total_log_likelihood(
        {"p": jnp.asarray(0.5)}
    )
    assert log_likelihood == pytest.approx(reference(y).sum(), abs=1e-4)


def test_masked_rows_are_not_validated():
    model = build_model(
        lambda p: dist.Poisson(p).expand([3]), [1, -1, 2], obs_mask=np.array([1, 0, 1], bool)
    )
    assert model.with_data([0, -1, 7]).y[2] == 7
    with pytest.raises(ValueError, match="row 2 is -1"):
        model.with_data([0, -1, -1])


def test_support_handles_latent_or_observed_total_count():
    def latent_total_model(y):
        total = numpyro.sample("total", dist.Poisson(0.1))
        numpyro.sample("y", dist.Binomial(total, 0.5), obs=y)

    model = jaxcheck.from_numpyro(latent_total_model, (np.array([9, 4, 0]),))
    with pytest.raises(ValueError, match=r"\[0, inf\): row 0 is -1"):
        model.with_data([-1, 4, 0])

    def observed_total_model(total, y):
        total = numpyro.sample("total", dist.Poisson(4.0), obs=total)
        numpyro.sample("y", dist.Binomial(total, 0.5), obs=y)

    model = jaxcheck.from_numpyro(observed_total_model, (TOTALS, TOTALS - 1))
    assert model.with_data({"total": TOTALS + 9, "y": TOTALS + 8}).y["y"][0] == 11
    with pytest.raises(ValueError, match=r"\[0, 1\]: row 0 is 2"):
        model.with_data({"total": TOTALS - 2, "y": TOTALS - 1})


def test_sites_inside_scan_are_validated():
    def model(y):
        p = numpyro.sample("p", dist.Beta(2, 2))

        def step(_, row):
            return None, numpyro.sample("y", dist.Binomial(row[0], p), obs=row[1])

        scan(step, None, (TOTALS, y))

    with pytest.raises(ValueError, match=r"\[0, 4\]: row 2 is 5"):
        jaxcheck.from_numpyro(model, (np.array([1, 5, 5]),))


def test_bounds_inside_scan_broadcast_over_panel():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())

        def step(_, row):
            truncated = dist.TruncatedNormal(mu * jnp.ones(2), high=row[0])
            return None, numpyro.sample("y", truncated, obs=row[1])

        scan(step, None, (TOTALS, y))

    y = np.array([[3.0, 1], [4.5, 5], [0, 4]])
    wrapped_model = jaxcheck.from_numpyro(model, (y,))
    expected = stats.truncnorm.logpdf(y, -np.inf, TOTALS[:, None] - 4, 4).sum()
    assert wrapped_model.total_log_likelihood({"mu": 4.0}) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"3\]: row \[0, 0\] is 4.5"):
        wrapped_model.with_data(y[[1, 1, 2]])


def test_placeholder_error_is_deferred_until_data_are_used():
    model = build_model(dist.LogNormal, np.zeros(3))
    y = np.array([[1.0, 2, 3], [2, 3, 4]])
    with pytest.raises(ValueError, match="'y' are outside the support"):
        model.require_available("data")
    first, second = map(model.with_data, y)
    assert "data" not in first.backend.unavailable
    assert jax.tree.structure(first) == jax.tree.structure(second)
    log_likelihood = jax.vmap(lambda y: model.with_data(y).total_log_likelihood({"p": 0.0}))(y)
    assert np.asarray(log_likelihood) == pytest.approx(stats.lognorm.logpdf(y, 1).sum(1))
