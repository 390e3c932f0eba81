"""Posterior fits that run under `jit` and `vmap`."""
