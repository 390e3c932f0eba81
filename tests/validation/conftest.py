"""Fixtures of the validation tests."""

import pytest

import jaxcheck
from tests.cases import NORMALS, normal_mean


@pytest.fixture(scope="package")
def normal_model():
    return jaxcheck.from_numpyro(normal_mean, (NORMALS,))
