"""Every use of JAX and NumPyro internals, each with a contract test."""
