"""The engines by name, and the fallback from the fastest to the most robust."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.outcomes import CUSTOM_ENGINE_CODES, OUTCOME_CODES
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.base import NUM_CHAINS, WeightedDraws
from jaxcheck._src.inference.hmc import ADAPTATION_WINDOW, HMCEngine, LongHMCEngine, NUTSEngine
from jaxcheck._src.inference.interface import Engine, FitRequest
from jaxcheck._src.inference.laplace import LaplaceEngine
from jaxcheck._src.inference.target import Target
from jaxcheck._src.numerics.control_flow import compute_if

# The fallback order of `engine="auto"`.
_AUTO_ENGINES: tuple[Engine, ...] = (LaplaceEngine(), HMCEngine(), LongHMCEngine(), NUTSEngine())

_ENGINES: dict[str, Engine] = {engine.name: engine for engine in _AUTO_ENGINES}

# The engine whose batch size applies where no engine runs, as with the user's `fit`.
DEFAULT_ENGINE = _AUTO_ENGINES[0]

_OVERSAMPLING_FACTOR = 1.5  # offsets the draws' unequal weights or their autocorrelation
_MAX_DRAW_ELEMENTS = 2**23  # draws times parameters
_MIN_DRAW_LIMIT = 4000  # `_MAX_DRAW_ELEMENTS` never limits a fit to fewer draws


def register_engine(engine: Engine) -> None:
    """Make an engine available under its name, as `engine=` of every entry point.

    `engine="auto"` never selects it. Its name is a key of `fits` only in the results that use it.

    Args:
        engine: An instance of a subclass of `Engine`.

    Raises:
        TypeError: If `engine` is not such an instance, or lacks a `name` or a `code`.
        ValueError: If its name or its code is in use, or its code is not from 6 to 255.

    Examples:
        Exact draws of a Poisson rate with a Gamma(1, 1) prior:

        >>> import jax
        >>> import jaxcheck
        >>> class GammaEngine(jaxcheck.Engine):
        ...     name = "gamma"
        ...     code = 100
        ...
        ...     def draw(self, key, request):
        ...         y, count = request.model.y, request.num_draws
        ...         rate = jax.random.gamma(key, 1.0 + y.sum(), (count,)) / (1 + y.size)
        ...         draws = {"rate": rate}
        ...         return self.make_fit(request, draws, ess=count, passes_diagnostics=True)
        >>> jaxcheck.register_engine(GammaEngine())  # now engine="gamma" selects it
    """
    if not isinstance(engine, Engine):
        raise TypeError(f"engine must be an instance of a subclass of Engine, not {engine!r}")
    if not isinstance(getattr(engine, "name", None), str):
        raise TypeError(f"{type(engine).__name__}.name must be set to a string")
    if not isinstance(getattr(engine, "code", None), int):
        raise TypeError(f"{type(engine).__name__}.code must be set to an integer")
    if engine.name in ("auto", *OUTCOME_CODES, *_ENGINES):
        raise ValueError(f"the engine name {engine.name!r} is in use; choose another name")
    if engine.code not in CUSTOM_ENGINE_CODES:
        raise ValueError(
            f"{type(engine).__name__}.code must be from {CUSTOM_ENGINE_CODES[0]} to "
            f"{CUSTOM_ENGINE_CODES[-1]}, not {engine.code}"
        )
    if any(engine.code == other.code for other in _ENGINES.values()):
        raise ValueError(f"the engine code {engine.code} is in use; choose another code")
    _ENGINES[engine.name] = engine


def resolve_engines(engine: str | ABC) -> tuple[Engine, ...]:
    """Return the engines for the option `engine` in fallback order, or raise `ValueError`."""
    if isinstance(engine, ABC):
        return (engine,)
    if engine == "auto":
        return _AUTO_ENGINES
    if engine == ABC.name:
        raise ValueError("ABC needs summaries of the data; pass engine=jaxcheck.ABC(summaries)")
    if not isinstance(engine, str) or engine not in _ENGINES:
        raise ValueError(f"unknown engine {engine!r}; choose from auto, {', '.join(_ENGINES)}")
    return (_ENGINES[engine],)


def select_engines(model: Model, engine: str | ABC) -> tuple[Engine, ...]:
    """Return those likelihood-based engines of the option `engine` that can fit `model`.

    Raises:
        ValueError: If `model` has too many parameters for `engine`.
    """
    # The target is built under a trace, so its values are not validated.
    dimension = jax.eval_shape(lambda: jnp.zeros(Target(model).size)).size
    candidates = resolve_engines(engine)
    engines = tuple(candidate for candidate in candidates if dimension <= candidate.max_dimension)
    if not engines:
        max_dimension = candidates[-1].max_dimension
        raise ValueError(
            f"engine={engine!r} fits up to {max_dimension:,} parameters, not {dimension:,}"
        )
    return engines


def get_custom_codes(engines: Iterable[Engine]) -> dict[str, int]:
    """Return the codes, by name, of those `engines` that are not built in."""
    return {engine.name: engine.code for engine in engines if engine.name not in OUTCOME_CODES}


def fit_posterior(
    key: Array,
    model: Model,
    num_draws: int,
    engines: Sequence[Engine],
    *,
    starts: int,
    allows_label_switching: bool = False,
    known_modes: Array | None = None,
    skips_search: bool = False,
) -> WeightedDraws:
    """Fit the posterior with each engine in turn until the diagnostics pass.

    Args:
        key: Random key.
        model: The model and its data.
        num_draws: Number of draws that the caller needs. About 1.5 times as many are requested.
        engines: The engines, in fallback order.
        starts: Number of initial points in the search for modes.
        allows_label_switching: Whether to ignore a mode that gives the data the same distribution.
        known_modes: That field of an earlier, failed fit to the same data.
        skips_search: Whether to omit the global search from the program. The result is then valid
            only if `needs_search` returns False for it.

    Returns:
        The first fit whose status is 0, or else the last fit.
    """
    target = None
    if any(engine.uses_likelihood for engine in engines):
        target = Target(model, allows_label_switching=allows_label_switching)
    request = FitRequest(
        model=model,
        num_draws=_compute_draw_count(num_draws, 1 if target is None else target.size),
        num_starts=starts,
        skips_search=skips_search,
        known_modes=known_modes,
        _target=target,
    )
    fit = engines[0].draw(key, request)
    for engine in engines[1:]:
        retry_request = replace(request, known_modes=fit.known_modes)
        fit = compute_if(fit.status != 0, functools.partial(engine.draw, key, retry_request), fit)
    return fit


def _compute_draw_count(num_draws: int, dimension: int) -> int:
    """Oversample `num_draws` within the memory limit, and round up to whole windows."""
    max_draws = max(_MAX_DRAW_ELEMENTS / dimension, _MIN_DRAW_LIMIT)
    draws_per_window = NUM_CHAINS * ADAPTATION_WINDOW
    num_windows = math.ceil(min(_OVERSAMPLING_FACTOR * num_draws, max_draws) / draws_per_window)
    return draws_per_window * num_windows
