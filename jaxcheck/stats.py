"""Built-in statistics and discrepancies.

Each function creates a test quantity for `check`, `check_many` or `calibrate`. The quantity
ignores masked observations, and a ratio that is undefined for a constant group counts as 0.

Every function accepts these keyword options:

- `by`: A variable with a group label for each row. The quantity is computed in each group.
- `combine`: How the values of the groups are reduced to a scalar: `"sd"` (the default), `"mean"`,
  `"min"` or `"max"`.
- `response`: The name of the response, if the model has several.

All except `zeros`, `dispersion`, `chi_square`, `freeman_tukey` and `deviance` also accept one of:

- `residuals`: True applies the quantity to (y - mean) / sd. `"quantile"` applies it to the normal
  scores of quantile residuals among 250 simulations. Either makes it a `Discrepancy`.
- `category`: Applies the quantity to the indicator `y == category`.

A variable (`by`, `against`, `coordinates` or `weights`) is the name or index of a model argument,
the name of a column of a data frame or dict among the arguments, a function of the context, or an
array. In `check_many`, use a name, so that each model gets its own values. Rows whose covariate or
group label is NaN are excluded.
"""

from jaxcheck._src.stats.dependence import (
    autocorrelation,
    runs,
    spatial_correlation,
    spread_trend,
    trend,
)
from jaxcheck._src.stats.discrepancies import chi_square, deviance, freeman_tukey
from jaxcheck._src.stats.summary import (
    dispersion,
    iqr,
    kurtosis,
    maximum,
    mean,
    median,
    minimum,
    quantile,
    sd,
    skewness,
    zeros,
)

__all__ = [
    "autocorrelation",
    "chi_square",
    "deviance",
    "dispersion",
    "freeman_tukey",
    "iqr",
    "kurtosis",
    "maximum",
    "mean",
    "median",
    "minimum",
    "quantile",
    "runs",
    "sd",
    "skewness",
    "spatial_correlation",
    "spread_trend",
    "trend",
    "zeros",
]
