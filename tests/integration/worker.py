"""One calibration run, which `test_distributed.py` starts in child processes.

Usage: python -m tests.integration.worker CHECKPOINT [PORT PROCESS_INDEX]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck
from tests import cases
from tests.cases import NORMALS


def run_calibration(seed=0, y=NORMALS, statistic=jnp.max, **options):
    model = jaxcheck.from_numpyro(cases.normal_mean, (y,))
    options = {"progress": False, "checkpoint_every": 0, "num_datasets": 100_003} | options
    return jaxcheck.calibrate(jax.random.key(seed), model, statistic, "posterior", **options)


def main():
    path, *cluster_arguments = sys.argv[1:]
    if cluster_arguments:
        port, process_index = cluster_arguments
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(process_index), coordinator_bind_address=address)
    run = run_calibration(checkpoint=path, devices=jax.devices())
    np.save(f"{path}.{jax.process_index()}.npy", run.p_upper["posterior"])


if __name__ == "__main__":
    main()
