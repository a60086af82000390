import numpy as np
import pytest

import qworkbench as qw
from qworkbench.core.errors import SettingError
from qworkbench.measures.plots import theme
from tests.widgets.driving import HOSTILE

LAYER = "model.layers.1.mlp.down_proj"


def traces(figure, kind):
    return [trace for trace in figure.data if trace.type == kind]


def line_colours(figure):
    return {trace.name: trace.line.color for trace in traces(figure, "scatter") if trace.name}


@pytest.mark.parametrize("metric", [None, "local", "weight"])
def test_each_cell_of_an_error_map_holds_its_own_layers_error(quantized, metric):
    errors = quantized.layer_errors()
    maps = traces(errors.plot(metric=metric) if metric else errors.plot(), "heatmap")
    for name, cells in zip(errors, maps, strict=True):
        drawn = {
            tuple(key): value
            for keys, values in zip(cells.customdata, cells.z, strict=True)
            for key, value in zip(keys, values, strict=True)
        }
        measured = getattr(errors[name], metric or "accumulated")
        assert drawn == {(name, layer): value for layer, value in measured.items()}


def test_variants_share_one_colour_scale(quantized):
    errors = quantized.layer_errors()
    figure = errors.plot()
    assert {cells.coloraxis for cells in traces(figure, "heatmap")} == {"coloraxis"}
    assert figure.layout.coloraxis.cmax == max(errors["w2"].accumulated.values())


def test_a_running_jobs_map_leaves_room_for_the_blocks_to_come(study):
    job = study.start(qw.Recipe(method="rtn"))
    assert not traces(job.layer_errors().plot(), "scatter")[0].y
    job.step()
    [cells] = traces(job.layer_errors().plot(), "heatmap")
    assert all(first > 0 and second is None for first, second in cells.z)


def test_a_variant_keeps_its_colour_in_every_plot(quantized):
    before = line_colours(quantized.layer_errors().plot())["w2"]
    quantized.remove("w4")
    scores = line_colours(quantized.perplexity(text="builtin", windows=2).plot())
    [bars] = traces(quantized.layer_detail("w2", LAYER).plot(), "bar")
    assert before == scores["w2"] == bars.marker.color != scores["original"]


def test_many_variants_stay_apart_and_never_look_like_the_original():
    looks = [tuple(theme.line(index).values()) for index in range(20)]
    assert len(set(looks)) == 20
    assert all(theme.colour(index) != theme.colour(0) for index in range(1, 20))


def test_scores_show_the_running_curve_and_the_interval(quantized):
    scores = quantized.perplexity("w2", text="builtin", windows=3)
    figure = scores.plot()
    _, curve, point = figure.data
    low, high = scores.difference("w2").interval
    assert curve.y[-1] == pytest.approx(scores["w2"].perplexity)
    assert point.x[0] - point.error_x.arrayminus[0] == pytest.approx(low)
    assert point.x[0] + point.error_x.array[0] == pytest.approx(high)
    assert "partial run" in figure.layout.annotations[0].text


def test_the_original_alone_has_a_curve_and_no_difference(study):
    assert [trace.name for trace in study.perplexity(text="builtin", windows=1).plot().data] == ["original"]


def test_activations_show_the_chosen_layer(study):
    activations = study.activations(2)
    [sizes] = activations.plot(layer=LAYER).select_traces({"name": "root mean square"})
    assert np.array_equal(sizes.y, activations.layers[LAYER].rms)


def test_a_layer_held_in_float_is_drawn_without_a_grid(study):
    variant = study.quantize(qw.Recipe(method="rtn", skip="down_proj"))
    assert "no grid" in study.layer_detail(variant, LAYER).plot().layout.annotations[0].text


def test_names_cannot_bring_markup_into_a_plot(quantized):
    quantized.rename("w4", HOSTILE)
    scores = quantized.perplexity(text="builtin", windows=2)
    for result in (quantized.layer_errors(), scores, quantized.layer_detail(HOSTILE, LAYER)):
        figure = result.plot().update_traces(customdata=None)  # handed back on a click, and never shown
        shown = repr(figure.to_dict())
        assert "&lt;img" in shown and "<img" not in shown and "$x$" not in shown


def test_mistakes_name_a_remedy(quantized):
    errors = quantized.layer_errors()
    with pytest.raises(SettingError, match="Did you mean 'metric'"):
        errors.plot(metrik="local")
    with pytest.raises(SettingError, match="Did you mean 'local'"):
        errors.plot(metric="locale")
    with pytest.raises(SettingError, match="no layer 'nowhere'"):
        quantized.activations(1).plot(layer="nowhere")
    with pytest.raises(SettingError, match="It takes none"):
        quantized.perplexity(windows=1).plot(metric="local")
    with pytest.raises(SettingError, match="matches 2 layers"):
        errors.plot(layer="down_proj")
    with pytest.raises(qw.QWorkbenchError, match="Did you mean 'w4'"):
        errors["w44"]
    assert errors.get("w44") is None


def test_a_plot_takes_a_layer_by_any_name_that_a_study_takes(quantized):
    for result in (quantized.layer_errors(), quantized.activations(1)):
        short, full = (result.plot(layer=name) for name in ("1.mlp.down_proj", "model.layers.1.mlp.down_proj"))
        assert short.layout.shapes and short.to_json() == full.to_json()
