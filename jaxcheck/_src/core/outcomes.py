"""The outcome of a posterior fit: the engine that produced it, or failure."""

from collections.abc import Mapping
from types import MappingProxyType

# Checkpoints store these codes, so they are permanent. Every `fits` dict has these keys.
OUTCOME_CODES = MappingProxyType(
    {
        "laplace": 0,
        "hmc": 1,
        "long_hmc": 2,
        "nuts": 3,
        "failed": 4,
        "abc": 5,
    }
)

FAILED_OUTCOME = OUTCOME_CODES["failed"]

# The codes that remain for registered engines. A code is stored as a uint8.
CUSTOM_ENGINE_CODES = range(len(OUTCOME_CODES), 256)


def extend_outcome_codes(custom_codes: Mapping[str, int]) -> dict[str, int]:
    """Return the codes of the built-in outcomes by name, followed by `custom_codes`."""
    return {**OUTCOME_CODES, **custom_codes}
