"""The finer settings of grids, activations and methods."""

import inspect

import pytest
import torch
from transformers import DynamicCache

import qworkbench as qw
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.options import grid_options
from qworkbench.grids.common.scheme import Scheme
from qworkbench.grids.common.static_ranges import RangeMeter
from qworkbench.layers.packed_linear import effective_weight, packed_layers
from qworkbench.methods.common.hessian import damped, factor
from qworkbench.methods.common.problem import LayerSolver
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.gptq import gptq, gptq_by_groups, side_by_side
from tests.support.helpers import logits, plain_logits, random_ids, study_of

DOWN = "model.layers.1.mlp.down_proj"


def problem():
    generator = torch.Generator().manual_seed(0)
    W, X, mix = (torch.randn(shape, generator=generator) for shape in [(12, 32), (200, 32), (32, 32)])
    X = X @ (torch.eye(32) + 0.3 * mix) * torch.linspace(0.5, 3, 32)
    return W, X.T @ X


def fit(options, symmetric=True, bits=3):
    options = grid_options(options)
    return Fit(Scheme(bits, 8, symmetric, float_zeros=options.float_zeros), torch.float32, options)


def small(family="llama"):
    study = study_of(family)
    study.calibrate(random_ids(4, 48).tolist())
    return study


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid_options": "row=all"}, "Did you mean 'rows'"),
        ({"grid_options": "codes=-9:9"}, "do not fit 4 bits"),
        ({"grid_options": "float_zeros"}, "no zero points"),
        ({"grid_options": "float_columns=2"}, "only 'gptq'"),
        ({"grid_options": "rows=all", "method": "corrected"}, "finds its own scales"),
        ({"activations": "fp8+asymmetric"}, "no zero point"),
        ({"activations": "int8+recent=4"}, "no option 'recent'"),
        ({"activations": "int8+per=32", "static_activations": True}, "one calibrated range"),
        ({"propagate": "none"}, "no use for propagate"),
        ({"method": "gptq+descent", "static_groups": False}, "follow act_order"),
    ],
)
def test_options_that_cannot_hold_are_explained(settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Recipe(**{"method": "rtn"} | settings)


def test_options_have_one_spelling():
    recipe = qw.Recipe(method="rtn", grid_options="fit=mse + rows=4", activations="int8+per=token", kv_cache=None)
    assert (
        recipe
        == qw.Recipe(method="rtn", grid_options="rows=4+fit=mse", activations="int8")
        == eval(repr(recipe), {"Recipe": qw.Recipe})
    )


def test_grids_follow_their_options():
    W, _ = problem()
    torch.testing.assert_close(
        fit("rows=5")(W).sizes[:5], (W[:5].view(5, 4, 8).abs().amax((0, 2)) / 3.5).expand(5, 4), rtol=1e-3, atol=0
    )
    assert len(fit("heads=3")(W).sizes[:, 0].unique()) == 3
    narrow = fit("codes=-2:2")(W)
    assert (
        narrow.round(9 * W).steps().unique().tolist() == [-2, -1, 0, 1, 2]
        and (narrow.errors(W).abs() <= narrow.sizes[..., None] / 2).all()
    )
    lowest = fit("float_zeros", symmetric=False)(W).round(W).dequantize().view(12, 4, 8).amin(-1)
    torch.testing.assert_close(lowest, W.view(12, 4, 8).amin(-1).clamp(max=0))
    plain, searched = (fit(text)(W).errors(W).abs().pow(2.4).sum(-1) for text in ("", "fit=mse"))
    assert (searched <= plain).all() and searched.sum() < 0.9 * plain.sum()


@pytest.mark.parametrize(("act_order", "floats"), [(False, 0), (True, 0), (False, 3)])
def test_dynamic_groups_are_the_papers(act_order, floats):
    (W, H), own = problem(), fit(f"float_columns={floats}", symmetric=False)
    factored = factor(H, 0.01, act_order, floats)
    order, rest = factored.order, W[:, factored.order].clone()
    U = torch.linalg.cholesky(damped(H, 0.01)[order][:, order].double().inverse(), upper=True).float()
    for j in range(32 - floats):
        if j % 8 == 0:
            grid = Fit(Scheme(3, None, False), torch.float32)(rest[:, j : min(j + 8, 32 - floats)])
        error = rest[:, j] - grid.round(rest[:, j : j + 1]).dequantize()[:, 0]
        rest[:, j:] -= (error / U[j, j])[:, None] * U[j, j:]
    values, groups = gptq_by_groups(W, factored, own)
    torch.testing.assert_close(values[:, order], rest, rtol=0, atol=5e-3)
    if floats:
        assert {*order[-floats:].tolist()} == {*H.diagonal().topk(floats).indices.tolist()}
    else:
        assert torch.equal(side_by_side(groups, own, order).dequantize(), values)
        assert not torch.equal(values, gptq(W, factored, own(W)).dequantize())


def test_roundings_follow_their_options():
    x = torch.tensor([[[-1.0, 0.2, 2.0, 0.9], [0.1, 0.0, 0.3, 0.2]]])
    torch.testing.assert_close(
        Rounding("int2", symmetric=False)(x), torch.tensor([[[-1.0, 0, 2, 1], [0.1, 0, 0.3, 0.2]]])
    )
    assert Rounding("int2", per="tensor")(x).tolist() == [[[0, 0, 2, 0], [0, 0, 0, 0]]]
    assert Rounding("int2", per=2)(x)[0, 0].tolist() == [-1, 0, 2, 0]
    assert Rounding("fp4", peak=6)(x)[0, 0].tolist() == [-1, 0, 2, 1]
    torch.testing.assert_close(
        Rounding("int2", centres=torch.full((4,), 50.0))(x + 50)[0, 0], torch.tensor([50.0, 50, 52, 50])
    )


def test_static_ranges_are_calibrated_in_each_way():
    def peak(way, samples):
        meter = RangeMeter(way)
        meter.add(samples)
        return meter.fixed(Rounding("int4")).peak

    samples = torch.tensor([[1.0, -2], [4, 0]])
    assert [peak(way, samples) for way in ("max", "mean", "moving")] == pytest.approx([4, 2.5, 1.98])
    normal = torch.randn(4, 20_000, generator=torch.Generator().manual_seed(0))
    assert peak("mse", normal) == pytest.approx(2.47, abs=0.12)  # the best for 15 even levels


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_recent_keys_stay_exact_alike_in_one_pass_and_in_decoding(attention):
    study = study_of("qwen2")
    study.model.set_attn_implementation(attention)
    none, kivi, naive = (
        study.quantize(qw.Recipe(method="rtn", bits=8, kv_cache=cache)).model
        for cache in (None, "int2+recent=8", "int2")
    )
    ids, cache = random_ids(1, 20), DynamicCache()
    exact, whole, rounded = (logits(model, ids) for model in (none, kivi, naive))
    assert (whole - exact)[:, :8].abs().max() < 0.01 < (whole - exact)[:, 8:].norm() < (rounded - exact)[:, 8:].norm()
    argument = "cache" if "cache" in inspect.signature(kivi.forward).parameters else "past_key_values"
    with torch.no_grad():
        steps = torch.cat(
            [kivi(input_ids=part, **{argument: cache}).logits for part in ids.split([5] + [1] * 15, 1)], 1
        )
    assert (steps - whole).norm() < 0.05 * (whole - exact).norm()


def test_propagate_says_which_errors_reach_a_layer(monkeypatch):
    study, solve, seen = small(), LayerSolver.solve, []

    def recording(self, layers, schemes, statistics, clippable):
        seen.append(statistics.H)
        return solve(self, layers, schemes, statistics, clippable)

    monkeypatch.setattr(LayerSolver, "solve", recording)
    for propagate, expected in {
        "none": (0, 0),
        "between_blocks": (0, 1),
        "within_blocks": (1, 0),
        "all": (1, 1),
    }.items():
        seen.clear()
        for bits in (2, 8):
            study.quantize(qw.Recipe(method="gptq", bits=bits, propagate=propagate))
        half = len(seen) // 2
        # The last linear group of the first block, and the first of the second.
        assert (
            tuple(not torch.equal(seen[linear_group], seen[half + linear_group]) for linear_group in (3, 4)) == expected
        )


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_each_setting_changes_the_variant_and_it_still_works(family):
    study = small(family)
    omniquant = {"method": "omniquant", "steps": 6, "symmetric": False, "bits": 4}
    cases = [
        (
            {"method": "awq", "symmetric": False},
            [{"mirrored_clip": True}, {"scale_shared_values": False}, {"awq_scales": "none"}],
        ),
        (
            {"method": "hqq", "group_size": "channel"},
            [{"grid_options": text} for text in ("down=16", "hqq_beta=1e4", "via=20")],
        ),
        ({"method": "gptq"}, [{"static_groups": False}, {"grid_options": "float_columns=4"}]),
        (omniquant, [{"learn_clipping": False}, {"augmented_loss": True}, {"weight_decay": 1}, {"scale_rate": 0.1}]),
        (
            omniquant | {"activations": "int6"},
            [{"activations": "int6+centred"}, {"grid_options": "rows=4+float_zeros"}],
        ),
        (
            {"method": "rtn", "kv_cache": "int6"},
            [{"kv_cache": f"int6+{text}"} for text in ("per=head", "static=mse+asymmetric")],
        ),
    ]
    original = logits(study.model)
    for base, changes in cases:
        usual = plain_logits(study.quantize(qw.Recipe(**base)).model)
        for change in changes:
            found = plain_logits(study.quantize(qw.Recipe(**base | change)).model)
            assert not torch.equal(found, usual) and (found - original).norm() < 1.6 * (usual - original).norm(), change


def test_weights_that_cannot_be_packed_say_so(tmp_path):
    variant = small().quantize(qw.Recipe(method="hqq", bits=2, group_size="channel", grid_options="down=16"))
    W = effective_weight(variant.model.get_submodule(DOWN))
    assert variant.kind == "simulated" and not packed_layers(variant.model) and "held as floats" in variant.notices[-1]
    assert len(W[:16, 0].unique()) <= 4 < len(W[0, :16].unique())
    assert variant.save(tmp_path / "out").format == "dense"


def test_the_finer_roundings_are_saved_and_loaded(tmp_path):
    settings = {"activations": "int6+asymmetric+centred+codes=0:50", "kv_cache": "int6+static=mean+recent=4"}
    variant = small().quantize(qw.Recipe(method="gptq", static_groups=False, grid_options="codes=-7:7", **settings))
    loaded = qw.load(variant.save(tmp_path / "out").path)
    assert loaded.recipe == variant.recipe and torch.equal(plain_logits(loaded.model), plain_logits(variant.model))


@pytest.mark.parametrize("activations", ["int8+centred", "int8+per=32", "int8+asymmetric"])
def test_no_standard_format_is_given_a_rounding_that_it_cannot_declare(activations, tmp_path):
    variant = small().quantize(qw.Recipe(method="rtn", bits=8, activations=activations))
    with pytest.raises(qw.QWorkbenchError, match="cannot hold activations"):
        variant.save(tmp_path / "out", format="compressed-tensors")
