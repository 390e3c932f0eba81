"""Compilation, batching, sharding, progress and checkpoints."""
