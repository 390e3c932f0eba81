"""Whether the validation of draws accepts NUTS fits of varied models, and rejects shifted ones.

python -m benchmarks.guards [--only schools ...]
"""

import argparse
import time
import warnings

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jaxcheck
from benchmarks.valid_models import make_cases
from jaxcheck._src.api.input_validation import load_draws


def run_nuts(case):
    mcmc = MCMC(
        NUTS(case.fn, target_accept_prob=0.9),
        num_warmup=400, num_samples=case.num_draws,
        num_chains=4, chain_method="vectorized", progress_bar=False,
    )  # fmt: skip
    mcmc.run(jax.random.key(0), *case.args)
    draws = mcmc.get_samples(group_by_chain=True)
    return {name: np.asarray(x) for name, x in draws.items() if name not in case.redraw}


def describe_validation(model, draws):
    try:
        _, diagnosis = load_draws(model, draws, jaxcheck.Statistic(np.max))
    except ValueError as error:
        return f"raises: {str(error).partition('. ')[0]}"
    details = [text for _, text in diagnosis.details]
    return "; ".join([*details, *diagnosis.notes]) or "accepted"


def shift_draws(draws, name):
    """Keep only the draws in the top fifth of one parameter, 1.4 standard deviations off."""
    pooled = {site: x.reshape(-1, *x.shape[2:]) for site, x in draws.items()}
    values = pooled[name].reshape(len(pooled[name]), -1)[:, -1]
    rows = np.flatnonzero(values >= np.quantile(values, 0.8))
    return {site: x[np.random.default_rng(0).permutation(rows)] for site, x in pooled.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    patterns = parser.parse_args().only
    warnings.simplefilter("ignore")
    for name, case in make_cases().items():
        if any(pattern in name for pattern in patterns):
            draws = run_nuts(case)
            model = jaxcheck.from_numpyro(case.fn, case.args, redraw=case.redraw)
            start_time = time.process_time()
            outcome = describe_validation(model, draws)
            seconds = time.process_time() - start_time
            site = next(site for site in model.shapes if site in draws)
            shifted = describe_validation(model, shift_draws(draws, site))
            print(f"{name:32} {seconds:4.1f} s  {outcome} | shifted: {shifted}", flush=True)


if __name__ == "__main__":
    main()
