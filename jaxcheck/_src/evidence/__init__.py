"""Bayes factors, false discovery rates and adjustments for multiple testing."""
