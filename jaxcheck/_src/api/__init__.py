"""The entry points. Each validates its arguments, calls `driver`, and warns or raises."""
