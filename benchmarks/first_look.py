"""How often the first look raises a false alarm, and how long it takes.

Datasets are simulated from a model of each example, at draws from its posterior for the real
data. Each is wrapped, fitted by jaxcheck, and looked at with the default options.

    python -m benchmarks.first_look [--datasets 200] [--only cbpp lynx]
"""

import argparse
import time
import warnings

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jaxcheck
from examples import biochemists, cbpp, lynx, newcomb, sleepstudy
from jaxcheck.kernels import simulate

CASES = {
    "newcomb": lambda: (newcomb.normal, (newcomb.load_data(),)),
    "lynx": lambda: (lynx.ar2, (lynx.load_data(),)),
    "cbpp": lambda: (cbpp.hierarchical, cbpp.load_data()),
    "sleepstudy": lambda: (sleepstudy.intercepts, sleepstudy.load_data()),
    "biochemists": lambda: (biochemists.poisson, biochemists.load_data()),
}


def report_false_alarms(name, num_datasets):
    """Print the alarm count and the run time of `first_look` on datasets from the case `name`."""
    model_fn, args = CASES[name]()
    mcmc = MCMC(NUTS(model_fn), num_warmup=500, num_samples=num_datasets, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    model = jaxcheck.from_numpyro(model_fn, args)
    data_keys, check_keys = jax.random.split(jax.random.key(1), (2, num_datasets))
    draws = {site: mcmc.get_samples()[site] for site in model.shapes}
    datasets = jax.vmap(lambda key, params: simulate(key, model, params)[0])(data_keys, draws)
    looks = []
    seconds = []
    for key, y in zip(check_keys, datasets, strict=True):
        start = time.perf_counter()
        looks.append(jaxcheck.first_look(key, model.with_data(y)))
        seconds.append(time.perf_counter() - start)
    p_values = np.concatenate([look.table["p_value"][look.table["reliable"]] for look in looks])
    print(
        f"{name}, {model_fn.__name__}: {sum(look.alarm for look in looks)} alarms and "
        f"{sum(not look.reliable for look in looks)} unreliable in {num_datasets}; "
        f"{np.mean(p_values <= 0.05):.1%} of single checks at or below 0.05; "
        f"{seconds[0]:.1f} s, then {np.median(seconds):.1f} s each",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxcheck.UnreliableWarning)
    for case in options.only:
        report_false_alarms(case, options.datasets)
