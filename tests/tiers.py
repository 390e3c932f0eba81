"""Assignment of test parameters to the quick and the slow tier."""

import pytest


def mark_slow_except(names, *quick_names):
    """Return `names` as parameters, of which all but `quick_names` are marked slow."""
    return [
        name if name in quick_names else pytest.param(name, marks=pytest.mark.slow)
        for name in names
    ]
