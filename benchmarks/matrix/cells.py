"""The cells of the matrix: for each, jaxcheck's call and its peers'."""

from benchmarks.matrix.families import FAMILIES, STATISTICS

METHODS = (
    "classic", "prior", "plugin", "sampled", "supremum", "score", "partial", "conditional",
    "holdout", "calibrated",
)  # fmt: skip
# These draw replicates at parameters whose cost to a peer is negligible.
_REPLICATE_ONLY_METHODS = ("classic", "prior", "plugin", "sampled")
SIZE = 10_000
SIZES = (10, 100, 1000, 100_000, 1_000_000)


def _make_posterior_cell(family, size, statistic, kind="numpyro"):
    cell = family, size, statistic
    jobs = {"jaxcheck": ("posterior:check", *cell, kind)}
    if size <= SIZE:
        jobs["pure_check"] = ("posterior:prepare_pure_check", *cell, kind)
    jobs["numpy"] = ("posterior:numpy", *cell)
    jobs["predictive"] = ("posterior:prepare_predictive", *cell)
    jobs["pymc"] = ("posterior:prepare_pymc", *cell)
    return f"{kind}/{family}/{statistic}/{size}", jobs


def generate_cells():
    """Yield each cell's name and, by tool, the function as "module:name" with its arguments."""
    for family in FAMILIES:
        yield from (
            _make_posterior_cell(family, SIZE, "max", kind) for kind in ("numpyro", "plain")
        )
    for family in ("normal", "poisson"):
        yield from (
            _make_posterior_cell(family, SIZE, name) for name in STATISTICS if name != "max"
        )
        yield from (_make_posterior_cell(family, size, "max") for size in SIZES)
    for name in METHODS:
        size = SIZE if name in _REPLICATE_ONLY_METHODS else 100
        peers = {"numpy": ("posterior:numpy", "normal", size, "max")} if size == SIZE else {}
        yield f"method/{name}/{size}", {"jaxcheck": ("others:prepare_method", name, size), **peers}
    yield (
        "calibrate/100",
        {"jaxcheck": ("others:prepare_calibrate", 100), "simuk": ("others:prepare_simuk", 100)},
    )
    for size in (100, 1000):
        jobs = {
            "jaxcheck": ("others:prepare_check_many", size),
            "numpy": ("others:prepare_numpy_many", size),
        }
        yield f"check_many/{size}", jobs
    for name, size in [("bh", 1000), ("by", 1000), ("bh", 10**6)]:
        jobs = {tool: ("others:prepare_adjust", tool, name, size) for tool in ("jaxcheck", "scipy")}
        yield f"adjust/{name}/{size}", jobs
    yield f"random-words/{SIZE}", {"jaxcheck": ("others:prepare_random_bits", SIZE)}
