"""The folds that `Split` makes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcheck
from jaxcheck import Split
from tests import cases
from tests.cases import NORMALS

GROUP_LABELS = st.lists(st.integers(0, 9), min_size=12, max_size=12).filter(
    lambda labels: len(set(labels)) > 3
)


def test_make_folds_excludes_masked_rows():
    model = jaxcheck.Model(NORMALS, lambda key, params: NORMALS, mask=np.arange(12) < 6)
    (is_fitted,), (is_held_out,), note = Split(time=True).make_folds(model)
    assert np.flatnonzero(is_held_out).tolist() == [3, 4, 5]
    assert is_fitted.sum() == 3
    assert "3 of 6" in note


@given(GROUP_LABELS)
def test_make_folds_assigns_each_group_to_one_subset(labels):
    labels = np.array(labels)
    split = Split(groups=pd.Series(labels).map("g{}".format), folds=2)
    is_fitted, is_held_out, _ = split.make_folds(cases.exponential(NORMALS))
    subsets = np.concatenate([is_fitted, is_held_out])
    assert (subsets.sum(0) == 1).all()
    for label in labels:
        assert len(set(subsets.argmax(0)[labels == label])) == 1


@given(GROUP_LABELS)
def test_make_folds_holds_out_latest_times(days):
    days = np.array(days)
    split = Split(time=pd.to_datetime(days, unit="D"))
    (is_fitted,), (is_held_out,), _ = split.make_folds(cases.exponential(NORMALS))
    assert days[is_fitted].max() < days[is_held_out].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "shape"),
        ({"groups": np.zeros(12)}, "too few"),
        ({"groups": [np.nan, *range(11)]}, "missing"),
        ({"time": list("abcdefghijkl")}, "numbers or dates"),
        ({"groups": range(12), "time": True}, "not both"),
        ({"share": 1.0}, "between 0 and 1"),
        ({"folds": 7}, "too few"),
    ],
)
def test_split_rejects_invalid_option(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Split(**options).make_folds(cases.exponential(NORMALS))
