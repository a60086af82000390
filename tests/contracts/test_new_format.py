"""A format that is defined in one file, this one, works everywhere with no other edit."""

import json

import pytest
from safetensors.torch import load_file

import qworkbench as qw
from qworkbench.core.errors import QWorkbenchError
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.gptq import integer_grid
from qworkbench.grids import QuantizedWeight
from tests.support.helpers import assert_same_weights
from tests.widgets.driving import click, fill, words

RECIPE = qw.Recipe(method="rtn", bits=5, group_size=32)


class Bytes(PackedFormat):
    name = "bytes"
    summary = "One byte for each code"
    grids = ("int",)
    markers = ("codes",)

    def layer_bytes(self, layer, scheme, dtype):
        return layer.outputs * (layer.inputs + scheme.groups(layer.inputs) * (dtype.itemsize + 1))

    def config(self, spec):
        layers = {layer.name: [scheme.bits, scheme.group_size] for layer, scheme in spec.layers.items()}
        return {"quant_method": self.name, "layers": layers}

    def encode(self, weight, rounding=None):
        return {"codes": weight.codes, "scales": weight.qparams.scales, "zeros": weight.qparams.zero_codes.byte()}

    def decode(self, layer, tensors, config):
        bits, group_size = config["layers"][layer.name]
        return QuantizedWeight(tensors["codes"], integer_grid(bits, group_size, tensors["scales"], tensors["zeros"]))


@pytest.fixture(autouse=True)
def registered():
    FORMATS.add(Bytes())
    yield
    FORMATS.remove("bytes")


def test_the_plan_foretells_its_size_and_its_conflicts(study, tmp_path):
    plan = study.plan(RECIPE, format="bytes")
    saved = study.quantize(RECIPE).save(tmp_path / "out", format="bytes")
    tensors = load_file(saved.path / "weights.safetensors")
    assert (plan.format, saved.format, [*plan.conflicts]) == ("bytes", "bytes", [])
    assert tensors["model.layers.0.mlp.up_proj.codes"].max() == 31
    assert plan.bytes == sum(tensor.nbytes for tensor in tensors.values())
    assert "bytes has no grid nf4" in study.plan(qw.Recipe(grid="nf4"), format="bytes").conflicts[0]


def test_the_command_line_lists_and_writes_it(run, tiny_folder):
    assert json.loads(run("list", "--json").out)["format"]["bytes"] == Bytes.summary
    run("quantize", tiny_folder, "--out", "out", "--method", "rtn", "--format", "bytes", "--card-windows", 0)
    assert any(key.endswith(".codes") for key in load_file("out/weights.safetensors"))
    assert json.loads(run("chat", "out", "--prompt", "Hello", "--max-new-tokens", 3, "--json").out)


def test_the_form_offers_and_writes_it(study, tmp_path):
    variant = study.quantize(RECIPE)
    panel = qw.widgets.SavePanel(study)
    fill(panel, {"Format": "bytes", "Folder": str(tmp_path / "out")})
    click(panel, "Save checkpoint")
    assert Bytes.summary in words(panel) and "as bytes (packed)" in words(panel)
    panel.close()
    assert_same_weights(qw.load(tmp_path / "out", device="cpu"), variant)


def test_a_study_keeps_a_variant_that_was_read_from_it(study, tmp_path):
    variant = study.quantize(RECIPE)
    study.add(qw.load(variant.save(tmp_path / "out", format="bytes").path, device="cpu"), name="read")
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study"), device="cpu").variants["read"], variant)


def test_a_writer_that_loses_something_is_caught(study, tmp_path, monkeypatch):
    encode = Bytes.encode
    monkeypatch.setattr(
        Bytes, "encode", lambda self, weight, _=None: encode(self, weight) | {"codes": weight.codes & 15}
    )
    with pytest.raises(QWorkbenchError, match=r"layers\.0"):
        study.quantize(RECIPE).save(tmp_path / "out", format="bytes")
    assert not (tmp_path / "out").exists()
