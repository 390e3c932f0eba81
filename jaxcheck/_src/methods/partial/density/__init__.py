"""Estimators of p(t | θ), the sampling density of a test quantity, as a function of θ.

`base` declares the interfaces. There is one estimator for each kind of quantity and of run:

| | One dataset (adaptive) | A calibration run (shared) |
|---|---|---|
| Statistic T(y) | `single_dataset` | `binned` |
| Discrepancy T(y, θ) | `discrepancy` | `location_scale` |

Both estimators for a statistic sample datasets with `level_set_mcmc` and fit their scores with
`score_regression`. Both for a discrepancy fit the model in `location_scale`.
"""
