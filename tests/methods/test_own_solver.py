"""A solver that the user writes."""

import pytest
import torch

import qworkbench as qw
from tests.support.helpers import assert_same_weights


def to_nearest(W, H, nearest):
    return torch.stack([nearest(W[:, j], j) for j in range(W.shape[1])], 1)


@pytest.mark.parametrize("settings", [{"group_size": 32}, {"symmetric": False}, {"grid": "nf4"}], ids=str)
def test_a_plain_loop_gives_what_rtn_gives_and_reopens_without_the_function(study, settings, tmp_path):
    own = study.quantize(qw.Recipe(method="own", **settings), solver=to_nearest)
    assert_same_weights(own, study.quantize(qw.Recipe(method="rtn", **settings)))
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study")).variants[own.name], own)


@pytest.mark.parametrize(
    ("method", "solver", "message"),
    [
        ("own", None, "needs a function"),
        ("gptq", to_nearest, "method='own'"),
        ("own", lambda W, H, nearest: None, "returned None"),
        ("own", lambda W, H, nearest: W.T[:3], "a tensor of shape"),
        ("own", lambda W, H, nearest: W, "not on the grid"),
        ("own", lambda W, H, nearest: W * torch.nan, "not on the grid"),
    ],
)
def test_mistakes_are_named(study, method, solver, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        study.quantize(qw.Recipe(method=method), solver=solver)
    assert not study.variants
