"""Built-in statistics and discrepancies."""
