"""Rewrites of traced programs that make them faster."""
