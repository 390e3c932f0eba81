"""Bayes factors against closed forms and numerical integrals."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, stats

from jaxcheck import evidence
from tests.evidence.float64 import EXTREME_P_VALUES, assert_close_in_float64

P_VALUES = np.array([1e-6, 0.001, 0.05, 0.3, 0.6, 0.999])


def test_bayes_factors_match_reference_values_at_five_percent():
    def compute_half_normal_factor(sd):
        return evidence.bayes_factor(0.05, dist.HalfNormal(sd))

    assert evidence.max_bayes_factor(0.05) == pytest.approx(3.87, abs=0.005)
    assert compute_half_normal_factor(3.0) == pytest.approx(2.01, abs=0.005)
    assert compute_half_normal_factor(7.07) > 1 > compute_half_normal_factor(7.09)


@pytest.mark.parametrize("sides", [1, 2])
def test_bayes_factors_equal_density_ratios(sides):
    z = stats.norm.isf(P_VALUES / sides)

    def compute_density_ratio(effect, z=z):
        return np.mean(
            [stats.norm.pdf(sign * z, effect) for sign in (1, -1)[:sides]], 0
        ) / stats.norm.pdf(z)

    def integrate_density_ratio(distribution):
        return integrate.quad_vec(
            lambda effect: compute_density_ratio(effect) * distribution.pdf(effect),
            *distribution.interval(1 - 1e-12),
        )[0]

    @jax.jit
    def compute_factors(p):
        effects = [1.5, jnp.array([0.5, 3]), dist.Normal(1.0, 2.0), dist.HalfNormal(2.0)]
        factors = [evidence.bayes_factor(p, x, sides) for x in effects]
        return [
            *factors,
            evidence.max_bayes_factor(p, sides),
            evidence.johnson_bayes_factor(p, 0.05, sides),
        ]

    expected = [
        compute_density_ratio(1.5),
        (compute_density_ratio(0.5) + compute_density_ratio(3)) / 2,
        integrate_density_ratio(stats.norm(1, 2)),
        integrate_density_ratio(stats.halfnorm(0, 2)),
    ]
    expected += [
        compute_density_ratio(np.linspace(0, 6, 6001)[:, None]).max(0),
        compute_density_ratio(stats.norm.isf(0.05 / sides)),
    ]
    assert np.array(compute_factors(P_VALUES)) == pytest.approx(np.array(expected), rel=1e-3)
    assert evidence.johnson_threshold(0.05, sides) == pytest.approx(expected[-1][2], rel=1e-4)
    boundary_factors = np.array(compute_factors(np.array([0, 1, np.nan, 2, 0.5, 0.5])))
    assert (boundary_factors[:, 0] > 1e4).all()
    assert np.isfinite(boundary_factors[:, 1]).all()
    assert np.isnan(boundary_factors[:, 2:4]).all()


def test_bayes_factor_accepts_p_value_below_float32_range():
    z = stats.norm.isf(1e-50)
    assert evidence.bayes_factor(1e-50, 2) == pytest.approx(np.exp(2 * z - 2), rel=1e-4)


def test_bayes_factors_exceed_float32_range():
    z = stats.norm.isf(EXTREME_P_VALUES)
    maximum = np.exp(z.clip(0) ** 2 / 2)
    assert_close_in_float64(evidence.max_bayes_factor(EXTREME_P_VALUES), maximum)
    assert_close_in_float64(
        evidence.min_false_discovery_rate(EXTREME_P_VALUES, 0.1), 9 / (9 + maximum)
    )
    assert_close_in_float64(evidence.false_discovery_rate(10**200, 1e-60), 1e-140)
    assert_close_in_float64(evidence.sellke_bayes_factor(1e-300), 1e300 / (np.e * 300 * np.log(10)))
    assert_close_in_float64(evidence.johnson_threshold(1e-120), maximum[1])

    def compute_log_ratio(mean, sd=1.0):
        return stats.norm.logpdf(z, mean, sd) - stats.norm.logpdf(z)

    expected = np.exp(compute_log_ratio(1.1, np.hypot(1, 2.3)))
    assert_close_in_float64(
        evidence.bayes_factor(EXTREME_P_VALUES, dist.Normal(1.1, 2.3)), expected
    )
    expected = (np.exp(compute_log_ratio(0.5)) + np.exp(compute_log_ratio(12))) / 2
    assert_close_in_float64(evidence.bayes_factor(EXTREME_P_VALUES, jnp.array([0.5, 12])), expected)
    expected, _ = integrate.quad(
        lambda x: np.exp(compute_log_ratio(x)[2]) * stats.halfnorm.pdf(x, scale=3.1), 0, 40
    )
    assert_close_in_float64(evidence.bayes_factor(1e-50, dist.HalfNormal(3.1)), expected, 1e-8)


@pytest.mark.parametrize("z", [0.5, 0.999, 1.0, 1.001, 1.02, 1.3, 4.0, 30.0])
def test_max_bayes_factor_is_the_two_sided_maximum(z):
    def compute_loss(effect):
        return effect**2 / 2 - np.logaddexp(effect * z, -effect * z) + np.log(2)

    optimum = optimize.minimize_scalar(compute_loss, bounds=(0, z + 1), options={"xatol": 1e-10})
    assert_close_in_float64(
        evidence.max_bayes_factor(2 * stats.norm.sf(z), 2), np.exp(-optimum.fun)
    )
