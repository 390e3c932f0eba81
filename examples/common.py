"""What the examples on real data share: NUTS, then a first look."""

import jax
from numpyro.infer import MCMC, NUTS

import jaxcheck


def run_first_look(model_fn, *args, **options):
    """Fit the NumPyro model `model_fn` with NUTS, and return the result of `first_look`."""
    fit_key, look_key = jax.random.split(jax.random.key(0))
    mcmc = MCMC(
        NUTS(model_fn, target_accept_prob=0.9), num_warmup=500, num_samples=1000, progress_bar=False
    )
    mcmc.run(fit_key, *args)
    model = jaxcheck.from_numpyro(model_fn, args)
    return jaxcheck.first_look(look_key, model, mcmc, **options)


def print_looks(looks):
    for name, look in looks.items():
        print(f"== {name}\n{look}\n")
