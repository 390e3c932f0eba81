"""Convergence diagnostics of the user's Markov chains, in NumPy or under a trace."""

import jax.scipy.special
import jax.scipy.stats
import numpy as np
import scipy.special
import scipy.stats
from jax import Array

from jaxcheck._src.core.draws import Diagnosis, format_element
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params, get_namespace, is_traced
from jaxcheck._src.numerics.mcmc_diagnostics import MAX_RHAT, compute_split_rhat

MIN_CHAIN_LENGTH = 4  # split R-hat needs two draws in each half

# Ranking sorts each parameter's draws, so chains are thinned to about this many numbers.
_MAX_HOST_ELEMENTS = 2**21

_MIN_THINNED_DRAWS = 1024

_MIN_THINNED_LENGTH = 64

_MAX_ASSUMED_CHAINS = 32  # where correlation cannot tell, a second axis this short counts chains

_ORIENTATION_COLUMNS = 64  # parameter elements from which the draw axis is inferred


def compute_rank_rhat(chains: np.ndarray | Array) -> np.ndarray | Array:
    """Compute the larger of the bulk and the folded rank-normalised split R-hat.

    Source: Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), section 4.

    Args:
        chains: Draws of shape `(num_chains, num_draws, ...)`.

    Returns:
        One value for each trailing element; NaN for a constant.
    """
    xp = get_namespace(chains)
    folded = xp.abs(chains - xp.median(chains, axis=(0, 1)))
    with np.errstate(divide="ignore", invalid="ignore"):
        bulk_rhat = compute_split_rhat(_normalize_ranks(chains), xp)
        tail_rhat = compute_split_rhat(_normalize_ranks(folded), xp)
    return xp.fmax(bulk_rhat, tail_rhat)


def _normalize_ranks(chains: np.ndarray | Array) -> np.ndarray | Array:
    library = jax.scipy if is_traced(chains) else scipy
    count = chains.shape[0] * chains.shape[1]
    ranks = library.stats.rankdata(chains.reshape(count, -1), axis=0)
    return library.special.ndtri((ranks - 3 / 8) / (count + 1 / 4)).reshape(chains.shape)


def diagnose_mixing(values: Params) -> Diagnosis:
    """Set `NOT_MIXED` if an R-hat is above `MAX_RHAT` or a chain never moves."""
    xp = get_namespace(values)
    chains = _flatten(values)
    num_chains, length, size = chains.shape
    is_stuck = (chains == chains[:, :1]).all((1, 2))
    max_draws = _MIN_THINNED_DRAWS
    if xp is np:
        max_draws = max(max_draws, _MAX_HOST_ELEMENTS // size)
    stride = max(length // max(max_draws // num_chains, _MIN_THINNED_LENGTH), 1)
    rhat = xp.nan_to_num(compute_rank_rhat(chains[:, ::stride]), posinf=np.inf)
    is_unmixed = (rhat > MAX_RHAT).any() | is_stuck.any()
    if xp is not np:
        return Diagnosis(flag_status(is_unmixed, Status.NOT_MIXED))
    if is_stuck.any():
        return Diagnosis.fail(Status.NOT_MIXED, f"chain {is_stuck.argmax()} never moves")
    if is_unmixed:
        name = format_element({name: x.shape[2:] for name, x in values.items()}, rhat.argmax())
        detail = f"R-hat of {name} is {rhat.max():.2f}"
        return Diagnosis.fail(Status.NOT_MIXED, detail, max_rhat=rhat.max())
    return Diagnosis()


def is_draw_axis_first(values: Params) -> bool:
    """Infer whether two unlabelled leading axes are (draws, chains) and not (chains, draws).

    Successive draws of a chain are correlated, and different chains are not. Where neither axis
    is clearly the more correlated, the longer one counts the draws.
    """
    chains = _flatten(values)
    rows, columns, size = chains.shape
    if is_traced(chains) or min(rows, columns) < MIN_CHAIN_LENGTH:
        return rows > columns and columns <= _MAX_ASSUMED_CHAINS
    centered = _normalize_ranks(chains[..., :: max(size // _ORIENTATION_COLUMNS, 1)])
    first_axis = (centered[1:] * centered[:-1]).mean((0, 1))
    second_axis = (centered[:, 1:] * centered[:, :-1]).mean((0, 1))
    # An antithetic sampler has a negative correlation; `tolerance` is 5 standard errors.
    tolerance = 5 * (2 / (rows * columns)) ** 0.5
    difference = np.abs(first_axis).max() - np.abs(second_axis).max()
    return bool(difference > 0 if abs(difference) > tolerance else rows > columns)


def _flatten(values: Params) -> np.ndarray | Array:
    """Concatenate all parameters into one array of shape (chains, draws, elements)."""
    xp = get_namespace(values)
    arrays = [xp.asarray(x, float) for x in values.values()]
    return xp.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays], -1)
