"""One model with a layer on each of GGUF's smaller grids, through all that a variant goes through."""

import gguf
import pytest
import torch

import qworkbench as qw
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.widgets.recipe_form import RecipeForm
from tests.pipeline.test_resuming import stopped_after_one_block
from tests.support.helpers import assert_same_weights, decoded_logits, logits, plain_logits, random_ids, study_of

GRIDS = {
    **{"0.self_attn.q_proj": "iq2_xxs", "0.self_attn.k_proj": "iq2_xs", "0.self_attn.v_proj": "iq2_s"},
    **{"0.self_attn.o_proj": "iq3_xxs", "0.mlp.down_proj": "q2_k", "0.mlp.up_proj": "q3_k"},
    **{"0.mlp.gate_proj": "q5_k", "1.self_attn.o_proj": "q5_1", "1.mlp.down_proj": "iq4_nl", "1.mlp.up_proj": "iq4_xs"},
}
RECIPE = qw.Recipe(
    grid="iq3_s",
    overrides={layer: {"grid": grid} for layer, grid in GRIDS.items()},
    head_grid="q2_k",
    embedding_grid="iq3_xxs",
)
pytestmark = pytest.mark.filterwarnings("error:.*(slower way|held as floats)")


@pytest.fixture(scope="module")
def study():
    study = study_of(hidden_size=256, intermediate_size=256)
    study.quantize(RECIPE, name="mixed")
    return study


def test_its_gguf_file_loads_packed_and_chats_through_the_kernels(study, tmp_path):
    variant = study.variants["mixed"]
    file = variant.save(tmp_path / "out").path / "model.gguf"
    blocks = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) == 2]
    assert {tensor.tensor_type.name.lower() for tensor in blocks} == {*GRIDS.values(), "iq3_s"}

    again, ids = qw.load(file, device="cpu"), random_ids(1, 14)
    assert_same_weights(again, variant)
    layers = [module for module in again.model.modules() if isinstance(module, PackedLinear)]
    held = sum(buffer.nbytes for layer in layers for buffer in layer.buffers())
    assert len(layers) == len(blocks) and held < 1.05 * sum(tensor.n_bytes for tensor in blocks)
    torch.testing.assert_close(logits(again.model), plain_logits(variant.model), rtol=0, atol=5e-3)
    assert again.chat("Hello", max_new_tokens=2).path == "fused"
    decoded = decoded_logits(again.loaded.kept[0].decoder, ids, 10)
    torch.testing.assert_close(decoded, logits(again.model, ids)[0, 9:], rtol=0, atol=5e-3)


def test_our_own_layout_and_a_saved_study_hold_it(study, tmp_path):
    variant = study.variants["mixed"]
    assert_same_weights(qw.load(variant.save(tmp_path / "own", format="qworkbench").path, device="cpu"), variant)
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study"), device="cpu").variants["mixed"], variant)


def test_a_job_is_resumed(study, tmp_path):
    stopped_after_one_block(study, RECIPE, tmp_path)
    with pytest.warns(qw.QWorkbenchWarning, match="1 of 2 blocks"):
        assert_same_weights(study.quantize(RECIPE, work_dir=tmp_path), study.variants["mixed"])


@pytest.mark.parametrize("layer", ["0.self_attn.q_proj", "0.mlp.down_proj", "1.mlp.up_proj"])
def test_the_views_show_it(study, layer):
    detail = study.layer_detail("mixed", layer)
    assert detail.scheme.grid == GRIDS[layer] and detail.counts.sum() == 256 * 256 and detail.plot()
    group = study.playground(layer, grid=GRIDS[layer], clip=0.9)
    for rounded, levels in ((detail.rounded_group, detail.group_levels), (group.rounded, group.levels)):
        assert abs(rounded[:, None] - levels).min(1).max() < 1e-7
    assert group.bits_per_weight == 8 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[GRIDS[layer].upper()]][1] / 256
    assert 0 < group.error < 0.5 and group.plot()
    trials = study.microscope(layer, methods=["rtn", "clip+gptq"], grid=GRIDS[layer]).trials
    assert trials["clip+gptq"].output_error < trials["rtn"].output_error


def test_the_form_keeps_its_recipe():
    form, recipe = RecipeForm(lambda: None), qw.Recipe(grid=RECIPE.grid, overrides=RECIPE.overrides)
    form.write(recipe)
    assert form.read() == recipe
