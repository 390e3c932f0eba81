"""The methods by name."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxcheck._src.core.quantities import Bundle, Discrepancy, Quantity, Statistic
from jaxcheck._src.methods.calibrated import CalibratedMethod
from jaxcheck._src.methods.conditional import ConditionalMethod
from jaxcheck._src.methods.holdout import HoldoutMethod
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.partial_method import PartialMethod
from jaxcheck._src.methods.plugin import PluginMethod
from jaxcheck._src.methods.predictive import (
    ClassicMethod,
    PosteriorMethod,
    PriorMethod,
    SampledMethod,
)
from jaxcheck._src.methods.score import ScoreMethod
from jaxcheck._src.methods.supremum import SupremumMethod

_METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        ClassicMethod(),
        PriorMethod(),
        PluginMethod(),
        PosteriorMethod(),
        SampledMethod(),
        PartialMethod(),
        ScoreMethod(),
        ConditionalMethod(),
        SupremumMethod(),
        HoldoutMethod(),
        CalibratedMethod(),
    )
}


class CheckGroup[Name](NamedTuple):
    """The named quantities that one run of a method evaluates, bundled if there are several."""

    method: Method
    names: list[Name]
    quantity: Quantity


def register_method(method: Method) -> None:
    """Make a method available under its name to `check`, `calibrate` and `check_many`.

    Args:
        method: An instance of a subclass of `Method`.

    Raises:
        TypeError: If `method` is not such an instance, or lacks a `name` or a `title`.
        ValueError: If its name is `"auto"` or is already registered.

    Examples:
        >>> import jaxcheck
        >>> class PosteriorMeanMethod(jaxcheck.Method):
        ...     name = "at_mean"
        ...     title = "Check at the posterior mean"
        ...
        ...     def compute_tails(self, context):
        ...         draws = context.select_draws(context.num_draws)
        ...         params = {name: x.mean(0) for name, x in draws.items()}
        ...         return jaxcheck.ReplicateSimulator(context, params).estimate_at_params(params)
        >>> jaxcheck.register_method(PosteriorMeanMethod())  # now method="at_mean" selects it
    """
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance of a subclass of Method, not {method!r}")
    for attribute in ("name", "title"):
        if not isinstance(getattr(method, attribute, None), str):
            raise TypeError(f"{type(method).__name__}.{attribute} must be set to a string")
    if method.name == "auto" or method.name in _METHODS:
        raise ValueError(f"the method name {method.name!r} is in use; choose another name")
    _METHODS[method.name] = method


def get_method(name: str) -> Method:
    """Return the method that is registered as `name`, or raise `ValueError`."""
    if not isinstance(name, str) or name not in _METHODS:
        raise ValueError(f"unknown method {name!r}; choose from auto, {', '.join(_METHODS)}")
    return _METHODS[name]


def resolve_method(name: str, quantity: Quantity) -> Method:
    """Return the method for `method=name`. `"auto"` never falls back to a weaker method."""
    if name == "auto":
        name = CalibratedMethod.name if isinstance(quantity, Discrepancy) else PartialMethod.name
    return get_method(name)


def validate_options(methods: Collection[Method], options: CheckOptions) -> None:
    """Raise for an option that is invalid, or that belongs to none of `methods`."""
    accepted = {name for method in methods for name in method.option_names}
    for owner in _METHODS.values():
        for name in owner.option_names:
            if name not in accepted and getattr(options, name) is not None:
                raise ValueError(f"{name}= is for method={owner.name!r}")
    options.validate_values()


def validate_params_option(methods: Collection[Method], options: CheckOptions) -> None:
    """Raise `ValueError` if one of `methods` would ignore the given `params`."""
    if options.params is None:
        return
    for method in methods:
        if not method.accepts_params:
            *others, last = (name for name, x in _METHODS.items() if x.accepts_params)
            raise ValueError(
                f"params= is for the methods {', '.join(others)} and {last}, not {method.name!r}"
            )


def group_checks[Name](
    methods: Mapping[Name, Method], quantities: Mapping[Name, Statistic | Discrepancy]
) -> Iterator[CheckGroup[Name]]:
    """Group the names in `methods`, so that quantities share replicates where they can."""
    for method in {method.name: method for method in methods.values()}.values():
        names = [name for name in methods if methods[name] is method]
        if method.supports_bundles and len(names) > 1:
            yield CheckGroup(method, names, Bundle(tuple(quantities[name] for name in names)))
        else:
            yield from (CheckGroup(method, [name], quantities[name]) for name in names)
