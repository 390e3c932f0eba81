"""Data types and input conversion."""
