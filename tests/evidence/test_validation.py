"""Invalid arguments of the functions in `evidence`."""

import numpy as np
import numpyro.distributions as dist
import pytest

from jaxcheck import evidence


@pytest.mark.parametrize(
    ("call_function", "message"),
    [
        (lambda: evidence.adjust([0.5, 1.2]), "between 0 and 1, not 1.2"),
        (lambda: evidence.q_values([-1e-50]), "between 0 and 1"),
        (lambda: evidence.literature_false_discovery_rate(["<0.001"]), "True in `truncated`"),
        (lambda: evidence.literature_false_discovery_rate([0.01], [np.nan]), "True or False"),
        (lambda: evidence.min_false_discovery_rate(0.05, 50), "prior_alternative"),
        (lambda: evidence.max_bayes_factor(0.05, 3), "sides"),
        (lambda: evidence.bayes_factor(0.05, dist.Cauchy()), "pass a sample"),
        (lambda: evidence.literature_false_discovery_rate([0.3, 0.2]), "no p-value is below"),
        (
            lambda: evidence.literature_false_discovery_rate([0.01, 0.02], [True]),
            "truncated has shape",
        ),
    ],
)
def test_invalid_argument_raises_error_that_names_it(call_function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call_function()
