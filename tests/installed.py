"""Verify that the installed package checks and calibrates. CI runs this outside the checkout."""

import jax
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxcheck

assert "site-packages" in jaxcheck.__file__
key = jax.random.key(0)
model = jaxcheck.from_numpyro(lambda y: numpyro.sample("y", dist.Normal(), obs=y), ([1.0, 0.0],))
result = jaxcheck.check(key, model, lambda y: y[0], method="classic")
assert abs(result.p_upper - stats.norm.sf(1)) < 4 * result.mcse
run = jaxcheck.calibrate(key, model, lambda y: y[0], "classic", 10_000, progress=False)
assert run.ks_distance("classic").value < 0.03
print(f"jaxcheck {jaxcheck.__version__} works as installed")
