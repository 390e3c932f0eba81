"""Replicated datasets and the evaluation of test quantities."""
