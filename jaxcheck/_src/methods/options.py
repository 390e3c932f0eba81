"""The options of a check: their names, defaults and model-independent validation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypedDict

from jax.typing import ArrayLike

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Statistic
from jaxcheck._src.core.split import Split
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.registry import resolve_engines
from jaxcheck._src.methods.base import FitFunction, PyTree
from jaxcheck._src.numerics.tail_probability import TIE_RULES

ParamsLike = Mapping[str, ArrayLike]
RegionLike = Mapping[str, tuple[ArrayLike, ArrayLike]]
GivenLike = Statistic | Callable[..., PyTree]

MAX_DRAWS = 10**7

# By default a check draws 1 to 10 blocks of replicates: as many as keep the number of blocks times
# the size of the data within the budget.
_DRAWS_PER_BLOCK = 4000
_MAX_BLOCKS = 10
_BLOCK_BUDGET = 5000


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    """The options of a check as the user gave them. `check` documents each field."""

    fit: FitFunction | None = None
    params: ParamsLike | None = None
    num_draws: int | None = None
    ties: str = "include"
    sampler: str = "auto"
    precision: float | None = None
    given: GivenLike | None = None
    region: RegionLike | None = None
    beta: float | None = None
    engine: str | ABC = "auto"
    split: Split | None = None
    num_refits: int | None = None
    refit_draws: int | None = None
    refit_from: str | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, PyTree]) -> "CheckOptions":
        """Build the options from `**options`, and raise `TypeError` for an unknown name."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in names:
                raise TypeError(f"unknown option {name!r}; choose from {', '.join(names)}")
        return cls(**keywords)

    def validate_values(self) -> None:
        """Raise `ValueError` or `TypeError` for a value that is invalid for every model."""
        _validate_choice("tie rule", self.ties, TIE_RULES)
        _validate_choice("sampler", self.sampler, ("auto", "importance", "nuts"))
        resolve_engines(self.engine)
        if self.refit_from is not None:
            _validate_choice("refit_from", self.refit_from, ("posterior", "prior"))
        if not (callable(self.given) or isinstance(self.given, Statistic | None)):
            raise TypeError(f"given must be a function of the data alone, not {self.given!r}")
        if not isinstance(self.split, Split | None):
            raise TypeError(f"split must be a jaxcheck.Split, not {self.split!r}")


# `Unpack` takes only a TypedDict, so these repeat the fields of `CheckOptions` for type checkers.
class CommonKeywords(TypedDict, total=False):
    """The options that every `**options` form accepts."""

    params: ParamsLike | None
    ties: str
    sampler: str
    given: GivenLike | None
    region: RegionLike | None
    beta: float | None
    engine: str | ABC
    split: Split | None
    num_refits: int | None
    refit_draws: int | None
    refit_from: str | None


class CheckManyKeywords(CommonKeywords, total=False):
    """The `**options` of `check_many`."""

    fit: FitFunction | None
    precision: float | None


class CheckKeywords(CheckManyKeywords, total=False):
    """The `**options` of `pure_check`."""

    num_draws: int | None


def get_default_num_draws(model: Model) -> int:
    """Return the default replicate count: 40,000, falling to 4,000 for large datasets."""
    return _DRAWS_PER_BLOCK * min(max(_BLOCK_BUDGET // model.size, 1), _MAX_BLOCKS)


def _validate_choice(label: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {label} {value!r}; choose from {', '.join(choices)}")
