import pytest

from qworkbench import widgets as panels
from qworkbench.compat.lightcompress.config import read_recipe_alone
from qworkbench.core.errors import TextError
from qworkbench.widgets import markup
from tests.compat.test_lightcompress import SHIPPED
from tests.widgets.driving import HOSTILE, click, fill, python, source, upload, words

MIXED = """
quant:
    method: SmoothQuant
    weight: &weight {bit: 8, symmetric: True, granularity: per_tensor}
    act: {bit: 6, symmetric: False, granularity: per_token}
    mix_bits:
        setting_0:
            layer_name: [down_proj#1]
            weight: {bit: 4, symmetric: True, granularity: per_channel, group_size: 32}
            act: {bit: 8, symmetric: True, granularity: per_tensor, static: True}
"""


def test_the_form_holds_all_of_each_config(study, opened, tmp_path):
    (tmp_path / "mixed.yml").write_text(MIXED)
    panel = opened(panels.QuantizePanel, study)
    for path in [*sorted(SHIPPED.glob("*.yml")), tmp_path / "mixed.yml"]:
        fill(panel, {"Config file": str(path)})
        click(panel, "Open")
        recipe, _ = read_recipe_alone(path, study.structure, 1)
        assert panel._form.read() == recipe and repr(recipe) in python(panel), path.name
    assert "contradicts granularity" in words(panel)
    click(panel, "Run")
    assert next(iter(study.variants.values())).recipe == study.plan(recipe).recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MIXED, "now holds the recipe of c.yml"),
        (f"quant: {{method: '{HOSTILE}'}}", "quant.method cannot be"),
        ("[", "YAML"),
    ],
)
def test_an_upload_is_read_or_leaves_the_form_alone(text, message, study, opened):
    panel = opened(panels.QuantizePanel, study)
    upload(panel, "Upload", "c.yml", text.encode())
    assert message in words(panel) and "<img" not in source(panel)
    assert panel._form.read().method == ("smoothquant" if text == MIXED else "corrected")


def test_an_upload_that_is_too_large_says_so(study, opened):
    panel = opened(panels.QuantizePanel, study)
    upload(panel, "Upload", "weights.yml", b"", 10**8)
    assert "the limit is 4 MB" in words(panel)


def test_words_in_backticks_are_shown_as_code():
    message = "Use `run <config>`, and not a lone `."
    expected = "Use <code>run &lt;config&gt;</code>, and not a lone `."
    assert expected in markup.notices([message])
    assert markup.error(TextError(message, message)).count(expected) == 2
