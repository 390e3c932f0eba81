r"""The partial posterior predictive p-value, p = ∫ P(T ≥ t | θ) π(θ | y \ t) dθ.

`method` is the entry point. It samples the partial posterior π(θ | y \ t) ∝ π(θ | y) / p(t | θ)
with `importance` if the density p(t | θ) is available, and with `adaptive_hmc` if it must be
learned for one dataset. `preparation` learns it for a calibration run. The estimators are in
`density`.
"""
