"""The NumPyro frontend.

`build.from_numpyro` traces a model, `analysis` determines how to replicate it, and the resulting
`backend.NumPyroBackend` provides its simulator and its densities.
"""
