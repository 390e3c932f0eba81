"""The implementation. Nothing here is public; imports run one way, as `pyproject.toml` states."""
