"""The p-values of a calibration run, and their summaries."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

from jaxcheck._src.core.conversion import as_fraction
from jaxcheck._src.core.outcomes import FAILED_OUTCOME, OUTCOME_CODES, extend_outcome_codes
from jaxcheck._src.evidence.false_discovery import false_discovery_rate
from jaxcheck._src.results.block_estimates import (
    Estimate,
    bound_block_mean,
    compute_binned_ks_distance,
    compute_error_allowance,
    compute_uniform_band,
    estimate_mean,
)
from jaxcheck._src.results.bounds import Bounds, bound_uniform_distance, widen_bounds
from jaxcheck._src.results.calibration_report import describe_calibration
from jaxcheck._src.results.result import compute_two_sided
from jaxcheck._src.runtime.checkpoint import COLUMN_KINDS, RESULT_SETTINGS, read_checkpoint

RESULT_COLUMNS = tuple(COLUMN_KINDS)

LOG_LIKELIHOOD = "log_likelihood"

_RANK_TEST_LEVEL = 1e-4  # the probability that uniform ranks are rejected

_WINDOW_RATIO = 1.25  # the density at a p-value is estimated within this factor of it

_MIN_WINDOW_COUNT = 20  # p-values in that window

_MIN_WINDOW_START = 10  # the window's lower endpoint, in multiples of the p-values' resolution


class _WindowFraction(NamedTuple):
    """The fraction of reliable p-values in a window, and its bounds over all datasets."""

    value: float
    relative_error: float
    low: float
    high: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Calibration:
    """The result of `calibrate`: each method's p-value for each simulated dataset.

    The first five attributes are dicts by method of arrays of shape `(num_datasets,)`: NumPy
    arrays from `calibrate`, and JAX arrays from `pure_calibrate`.

    A summary that returns `(value, error)` uses the reliable datasets, and adds the fraction of
    unreliable ones to the error. Summaries of the distribution also add the resolution of Monte
    Carlo p-values. The `bound_` methods cover all datasets, whatever the unreliable p-values are.

    Attributes:
        p_upper: P(T_rep >= T_obs).
        p_lower: P(T_rep <= T_obs).
        mcse: The Monte Carlo standard error of the smaller tail.
        is_bound: Whether the smaller tail is only an upper confidence limit.
        status: `Status` bits; 0 where every diagnostic passed.
        data: The simulated datasets if `keep_data=True`, and otherwise None.
        methods: The names of the methods.
        num_draws: The number of replicates per p-value.
        block_size: The number of consecutive datasets that use common random numbers.
        notes: What was redrawn, masked or held fixed.
        fit_outcome: If jaxcheck fitted the datasets, each one's index among the keys of `fits`.
        ranks: If the fitted datasets also came from the prior predictive, the posterior
            probability below each true parameter and below the true log likelihood. These are
            uniform if the fits are correct.
        outcome_names: The keys of `fits`.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> run = jaxcheck.calibrate(
        ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
        ...     data_from={"mu": 0.0}, progress=False,
        ... )
        >>> run.p_upper["classic"].shape
        (1000,)
    """

    p_upper: dict[str, Any]
    p_lower: dict[str, Any]
    mcse: dict[str, Any]
    is_bound: dict[str, Any]
    status: dict[str, Any]
    data: Any
    methods: tuple[str, ...] = field(metadata={"static": True})
    num_draws: int = field(metadata={"static": True})
    block_size: int = field(metadata={"static": True})
    notes: tuple[str, ...] = field(metadata={"static": True})

    fit_outcome: np.ndarray | jax.Array | None = None
    ranks: dict[str, np.ndarray | jax.Array] | None = None
    outcome_names: tuple[str, ...] = field(default=tuple(OUTCOME_CODES), metadata={"static": True})

    @classmethod
    def from_arrays(cls, results: dict[str, Any], settings: dict[str, Any]) -> "Calibration":
        """Build a run from its arrays and settings, in the layout that a checkpoint stores."""
        methods = tuple(settings["methods"])
        columns = {
            name: {method: results[name][method] for method in methods} for name in RESULT_COLUMNS
        }
        outcome_codes = extend_outcome_codes(settings.get("engine_codes", {}))
        fit_outcome = results.get("fit_outcome")
        if fit_outcome is not None and "engine_codes" in settings:
            # Only for the built-in outcomes is the code also the index.
            fit_outcome = sum(
                np.uint8(index) * (fit_outcome == code)
                for index, code in enumerate(outcome_codes.values())
            )
        return cls(
            **columns,
            data=results.get("data"),
            methods=methods,
            num_draws=settings["num_draws"],
            block_size=settings["block_size"],
            notes=tuple(settings["notes"]),
            fit_outcome=fit_outcome,
            ranks=results.get("ranks"),
            outcome_names=tuple(outcome_codes),
        )

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Calibration":
        """Load the completed datasets from a checkpoint.

        Args:
            path: The file that was passed to `calibrate` as `checkpoint`.

        Returns:
            The run, restricted to the completed datasets.

        Raises:
            ValueError: If the file is damaged, or contains no completed dataset.

        Examples:
            >>> import tempfile
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     path = f"{directory}/run.npz"
            ...     _ = jaxcheck.calibrate(
            ...         jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...         data_from={"mu": 0.0}, checkpoint=path, progress=False,
            ...     )
            ...     jaxcheck.Calibration.load(path).num_datasets
            1000
        """
        header, attempts, results = read_checkpoint(path, RESULT_SETTINGS)
        completed_count = np.count_nonzero(attempts)
        if not completed_count:
            raise ValueError(f"the run in {os.fspath(path)!r} has not finished any dataset yet")
        completed = jax.tree.map(lambda column: column[:completed_count], results)
        return cls.from_arrays(completed, header["settings"])

    @property
    def num_datasets(self) -> int:
        """The number of simulated datasets."""
        return self.p_upper[self.methods[0]].shape[-1]

    @property
    def p_value(self) -> dict[str, Any]:
        """The two-sided p-values, by method."""
        return {
            method: compute_two_sided(self.p_upper[method], self.p_lower[method])
            for method in self.methods
        }

    @property
    def reliable(self) -> dict[str, Any]:
        """Boolean arrays by method, False for the datasets where a diagnostic failed."""
        return {method: self.status[method] == 0 for method in self.methods}

    @property
    def fits(self) -> dict[str, int] | None:
        """The number of datasets fitted by each engine, and `"failed"`; None without fits."""
        if self.fit_outcome is None:
            return None
        counts = np.bincount(self.fit_outcome, minlength=len(self.outcome_names))
        return dict(zip(self.outcome_names, counts.tolist(), strict=True))

    @property
    def ranks_are_uniform(self) -> bool:
        """False if a KS test of `ranks` at level 0.0001 shows that the fits are wrong."""
        distances = self.rank_distances(1 - _RANK_TEST_LEVEL)
        return not any(distance > band for distance, band in distances.values())

    def rank_distances(self, coverage: float = 0.95) -> dict[str, tuple[float, float]]:
        """Compute the KS distance from uniform of the simulation-based calibration ranks.

        Args:
            coverage: The probability that correct fits keep every distance within its band.

        Returns:
            By parameter, the largest distance among its elements, and the band for that distance.

        Raises:
            ValueError: If `ranks` is None, or `coverage` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import numpy as np
            >>> import numpyro
            >>> import numpyro.distributions as dist
            >>> import jaxcheck
            >>> def normal_mean(y):
            ...     mu = numpyro.sample("mu", dist.Normal())
            ...     numpyro.sample("y", dist.Normal(mu), obs=y)
            >>> model = jaxcheck.from_numpyro(normal_mean, (np.linspace(-1.5, 1.5, 9),))
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "posterior", 200,
            ...     engine="laplace", progress=False,
            ... )
            >>> distance, band = run.rank_distances()["mu"]
            >>> distance < 0.25
            True
        """
        coverage = as_fraction(coverage, "coverage")
        if self.ranks is None:
            raise ValueError(
                "ranks is None; call calibrate without fit= and data_from=, so that jaxcheck fits "
                "datasets from the prior predictive"
            )
        is_fitted = np.asarray(self.fit_outcome) != FAILED_OUTCOME
        ranks_by_site = {
            name: np.reshape(ranks, (len(is_fitted), -1)).T for name, ranks in self.ranks.items()
        }
        bonferroni_coverage = 1 - (1 - coverage) / sum(map(len, ranks_by_site.values()))
        summaries = {}
        for name, element_ranks in ranks_by_site.items():
            distances = [compute_binned_ks_distance(ranks[is_fitted]) for ranks in element_ranks]
            worst = element_ranks[np.argmax(distances)]
            band = compute_uniform_band(worst, is_fitted, self.block_size, bonferroni_coverage)
            summaries[name] = (max(distances), band + 1 / self.num_draws)
        return summaries

    def reliable_values(self, method: str, tail: str = "upper") -> np.ndarray:
        """Return the p-values of the reliable datasets, which summaries and plots use.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A vector with one p-value per reliable dataset.

        Raises:
            ValueError: If `method` or `tail` is unknown.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.reliable_values("classic").ndim
            1
        """
        p_values, is_reliable = self._get_p_values(method, tail)
        return p_values[is_reliable]

    def mean(self, method: str, tail: str = "upper") -> Estimate:
        """Estimate the mean p-value.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A named tuple `(value, error)`.

        Raises:
            ValueError: If `method` or `tail` is unknown.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> abs(run.mean("classic").value - 0.5) < 0.1
            True
        """
        p_values, is_reliable = self._get_p_values(method, tail)
        mean, error = estimate_mean(p_values, is_reliable, self.block_size)
        return Estimate(mean, error + compute_error_allowance(~is_reliable, self.block_size))

    def bound_mean(self, method: str, tail: str = "upper", coverage: float = 0.95) -> Bounds:
        """Compute a confidence interval for the mean p-value of all datasets.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.
            coverage: The confidence level, in (0, 1).

        Returns:
            A named tuple `(low, high)`.

        Raises:
            ValueError: If `method` or `tail` is unknown, or `coverage` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> low, high = run.bound_mean("classic")
            >>> 0.35 < low < high < 0.65
            True
        """
        lower, upper = self.bound_p_values(method, tail)
        return bound_block_mean(lower, upper, self.block_size, coverage)

    def bound_p_values(self, method: str, tail: str = "upper") -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper limit of each dataset's p-value.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            Two arrays of shape `(num_datasets,)`. The limits are 0 and 1 for an unreliable
            dataset, and the lower limit is 0 where the p-value is only a bound.

        Raises:
            ValueError: If `method` or `tail` is unknown.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> lower, upper = run.bound_p_values("classic")
            >>> print((lower <= upper).all())
            True
        """
        p_values, is_reliable = self._get_p_values(method, tail)
        is_bound = np.asarray(self.is_bound[method])
        if tail != "two-sided":  # only the smaller tail is a bound
            upper_is_smaller = np.asarray(self.p_upper[method] <= self.p_lower[method])
            is_bound = is_bound & (upper_is_smaller == (tail == "upper"))
        return np.where(is_reliable & ~is_bound, p_values, 0), np.where(is_reliable, p_values, 1)

    def find_undecided(self, method: str, level: float, tail: str = "two-sided") -> np.ndarray:
        """Find the datasets whose p-value may lie on either side of `level`.

        Args:
            method: One of `methods`.
            level: The significance level.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A boolean array of shape `(num_datasets,)`.

        Raises:
            ValueError: If `method` or `tail` is unknown.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.find_undecided("classic", 0.05).shape
            (1000,)
        """
        lower, upper = self.bound_p_values(method, tail)
        return (lower <= level) & (upper > level)

    def rejection_rate(self, method: str, level: float = 0.05, tail: str = "two-sided") -> Estimate:
        """Estimate the fraction of p-values at or below `level`: the check's size or power.

        A bound above `level` may conceal a rejection, so the fraction of such bounds is added to
        the error. With many of them, or many unreliable datasets, use `bound_rejection_rate`.

        Args:
            method: One of `methods`.
            level: The significance level, in (0, 1).
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A named tuple `(value, error)`.

        Raises:
            ValueError: If `method` or `tail` is unknown, or `level` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> abs(run.rejection_rate("classic", 0.1).value - 0.1) < 0.08
            True
        """
        _validate_level(level)
        p_values, is_reliable = self._get_p_values(method, tail)
        rate, error = estimate_mean(p_values <= level, is_reliable, self.block_size)
        if rate in (0, 1):  # the sample variance is 0, so use the weight of one dataset
            error = 1 / int(is_reliable.sum())
        error += compute_error_allowance(self.find_undecided(method, level, tail), self.block_size)
        return Estimate(rate, error + self._get_resolution(tail))

    def bound_rejection_rate(
        self, method: str, level: float = 0.05, tail: str = "two-sided", coverage: float = 0.95
    ) -> Bounds:
        """Compute a confidence interval for the rejection rate of all datasets.

        The lower endpoint rejects no undecided dataset, and the upper endpoint rejects all.

        Args:
            method: One of `methods`.
            level: The significance level, in (0, 1).
            tail: `"upper"`, `"lower"` or `"two-sided"`.
            coverage: The confidence level, in (0, 1).

        Returns:
            A named tuple `(low, high)`.

        Raises:
            ValueError: If `method` or `tail` is unknown, or `level` or `coverage` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> low, high = run.bound_rejection_rate("classic", 0.05)
            >>> low < high < 0.2
            True
        """
        _validate_level(level)
        lower, upper = self.bound_p_values(method, tail)
        bounds = bound_block_mean(upper <= level, lower <= level, self.block_size, coverage)
        return widen_bounds(bounds, self._get_resolution(tail))

    def false_discovery_rate(
        self,
        alternative: "Calibration",
        method: str,
        p_value: float,
        prior_alternative: float = 0.5,
        tail: str = "two-sided",
    ) -> Estimate:
        """Estimate the local false discovery rate at `p_value`, with this run as the null.

        The Bayes factor is the ratio of the two runs' fractions of p-values within a factor of
        1.25 of `p_value`.

        Args:
            alternative: A run under the alternative, with the same `num_draws`.
            method: A method of both runs.
            p_value: The observed p-value, in (0, 0.8].
            prior_alternative: The prior probability of the alternative.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A named tuple `(value, error)`. The error covers any number of unreliable datasets
            having p-values in the window.

        Raises:
            ValueError: If an argument is invalid, `num_draws` is too small to resolve `p_value`,
                or either run has fewer than 20 p-values in the window.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.false_discovery_rate(run, "classic", 0.5).value  # the Bayes factor is 1
            0.5
        """
        if alternative.num_draws != self.num_draws:
            raise ValueError(
                f"the two runs must have the same num_draws, not {self.num_draws} and "
                f"{alternative.num_draws}"
            )
        window = Bounds(as_fraction(p_value, "p_value") / _WINDOW_RATIO, p_value * _WINDOW_RATIO)
        if window.high > 1:
            raise ValueError(f"p_value must be at most {1 / _WINDOW_RATIO:g}, not {p_value:g}")
        min_start = _MIN_WINDOW_START * self._get_resolution(tail)
        if window.low < min_start:
            raise ValueError(
                f"p_value={p_value:g} is below {min_start * _WINDOW_RATIO:.2g}, the smallest that "
                f"num_draws={self.num_draws} resolves; raise num_draws"
            )
        null = self._estimate_window_fraction(method, tail, window)
        other = alternative._estimate_window_fraction(method, tail, window)
        factors = [other.value / null.value, other.low / null.high, other.high / null.low]
        rate, *extremes = false_discovery_rate(factors, float(prior_alternative)).tolist()
        # The delta method gives the sampling error.
        error = rate * (1 - rate) * math.hypot(null.relative_error, other.relative_error)
        return Estimate(rate, error + max(abs(extreme - rate) for extreme in extremes))

    def ks_distance(self, method: str, tail: str = "upper") -> Estimate:
        """Estimate the Kolmogorov-Smirnov distance of the p-values from uniform.

        A finite sample of uniform p-values has a positive distance; compare with `uniform_band`.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.

        Returns:
            A named tuple `(value, error)`. The error is that of the ECDF where the distance is
            attained. Both are NaN if no dataset is reliable.

        Raises:
            ValueError: If `method` or `tail` is unknown.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.ks_distance("classic").value < 0.15
            True
        """
        p_values, is_reliable = self._get_p_values(method, tail)
        if not is_reliable.any():
            return Estimate(np.nan, np.nan)
        test = stats.ks_1samp(p_values[is_reliable], lambda p: p, method="asymp")
        ecdf = estimate_mean(p_values <= test.statistic_location, is_reliable, self.block_size)
        error = ecdf.error + compute_error_allowance(~is_reliable, self.block_size)
        return Estimate(float(test.statistic), error + self._get_resolution(tail))

    def bound_ks_distance(self, method: str, tail: str = "upper", coverage: float = 0.95) -> Bounds:
        """Compute a confidence interval for the KS distance from uniform of all datasets.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.
            coverage: The confidence level, in (0, 1).

        Returns:
            A named tuple `(low, high)`. A positive `low` shows that the p-values are not uniform.

        Raises:
            ValueError: If `method` or `tail` is unknown, or `coverage` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.bound_ks_distance("classic", coverage=0.9999).low
            0.0
        """
        coverage = as_fraction(coverage, "coverage")
        lower, upper = self.bound_p_values(method, tail)
        mask = np.ones(len(lower), bool)
        margin = max(
            compute_uniform_band(limits, mask, self.block_size, coverage)
            for limits in (lower, upper)
        )
        bounds = bound_uniform_distance(lower, upper)
        return widen_bounds(bounds, margin + self._get_resolution(tail))

    def uniform_band(self, method: str, tail: str = "upper", coverage: float = 0.95) -> float:
        """Compute the KS distance that uniform p-values stay below with probability `coverage`.

        This approximation is Kolmogorov's limit, widened by the measured dependence within blocks,
        the resolution of Monte Carlo p-values and the fraction of unreliable datasets.

        Args:
            method: One of `methods`.
            tail: `"upper"`, `"lower"` or `"two-sided"`.
            coverage: The probability that uniform p-values stay within the band.

        Returns:
            The half-width of the band around the uniform CDF.

        Raises:
            ValueError: If `method` or `tail` is unknown, or `coverage` is not in (0, 1).

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> run = jaxcheck.calibrate(
            ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
            ...     data_from={"mu": 0.0}, progress=False,
            ... )
            >>> run.ks_distance("classic").value < run.uniform_band("classic", coverage=0.9999)
            True
        """
        coverage = as_fraction(coverage, "coverage")
        p_values, is_reliable = self._get_p_values(method, tail)
        band = compute_uniform_band(p_values, is_reliable, self.block_size, coverage)
        return band + self._get_resolution(tail)

    def __repr__(self) -> str:
        return describe_calibration(self)

    def _get_resolution(self, tail: str) -> float:
        """Return the spacing of unweighted Monte Carlo p-values."""
        return (2 if tail == "two-sided" else 1) / self.num_draws

    def _get_p_values(self, method: str, tail: str) -> tuple[np.ndarray, np.ndarray]:
        """Return every dataset's p-value, and whether it is reliable."""
        if method not in self.methods:
            raise ValueError(f"this run has the methods {self.methods}, not {method!r}")
        upper = np.asarray(self.p_upper[method])
        lower = np.asarray(self.p_lower[method])
        if upper.ndim != 1:
            raise ValueError(
                f"p_upper has shape {upper.shape}, so this is a batch of runs; select one with "
                "jax.tree.map"
            )
        if tail not in ("upper", "lower", "two-sided"):
            raise ValueError(f"tail must be 'upper', 'lower' or 'two-sided', not {tail!r}")
        is_reliable = np.asarray(self.status[method]) == 0
        if tail == "two-sided":
            return compute_two_sided(upper, lower), is_reliable
        return (upper if tail == "upper" else lower), is_reliable

    def _estimate_window_fraction(self, method: str, tail: str, window: Bounds) -> _WindowFraction:
        p_values, is_reliable = self._get_p_values(method, tail)
        is_in_window = (window.low < p_values) & (p_values <= window.high)
        count = np.sum(is_in_window, where=is_reliable)
        if count < _MIN_WINDOW_COUNT:
            raise ValueError(
                f"only {count} p-values lie near p_value, in ({window.low:g}, {window.high:g}], "
                f"but {_MIN_WINDOW_COUNT} are required; raise num_datasets"
            )
        fraction, error = estimate_mean(is_in_window, is_reliable, self.block_size)
        low = fraction * is_reliable.mean()
        high = low + compute_error_allowance(~is_reliable, self.block_size)
        return _WindowFraction(fraction, error / fraction, low, high)


def _validate_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}")
