"""A vision tower goes into a GGUF file of its own, which a size counts. `make interop` runs it in llama.cpp."""

import gguf
import pytest
import torch

import qworkbench as qw
from qworkbench.formats.gguf.mmproj import mmproj_bytes
from tests.support.vision import tiny_processor, tiny_vision_model

Q4_0 = qw.Recipe(method="rtn", grid="q4_0")


def study_of(family, dtype=torch.float32):
    return qw.Study(tiny_vision_model(family, processor := tiny_processor(family)).to(dtype), tokenizer=processor)


@pytest.mark.parametrize(("family", "dtype"), [("idefics3", torch.bfloat16), ("gemma3", torch.float32)])
def test_the_file_has_the_whole_tower_and_a_size_counts_it(family, dtype, tmp_path):
    study = study_of(family, dtype)
    saved = study.quantize(Q4_0).save(tmp_path / "out", format="gguf")
    reader = gguf.GGUFReader(file := saved.path / "mmproj-model.gguf")
    outside = {*study.model.base_model.parameters()} - {*study.model.get_decoder().parameters()}
    heads = sum(p.numel() for name, p in study.model.named_parameters() if ".head." in name)
    assert sum(tensor.n_elements for tensor in reader.tensors) == sum(p.numel() for p in outside) - heads
    assert reader.fields["clip.projector_type"].contents() == family
    assert file.stat().st_size == mmproj_bytes(study.original) and f"--mmproj {file}" in saved.usage

    study.calibrate("builtin", samples=4, seq_len=32)
    recipe = qw.Recipe(method="rtn", size=saved.weight_bytes)
    fitted = study.quantize(study.plan(recipe, format="gguf").recipe).save(tmp_path / "fitted", format="gguf")
    assert (fitted.path / file.name).exists() and fitted.weight_bytes <= saved.weight_bytes


def test_without_a_processor_there_is_a_notice_and_no_file(tmp_path):
    processor = tiny_processor("idefics3")
    study = qw.Study(tiny_vision_model("idefics3", processor), tokenizer=processor.tokenizer)
    saved = study.quantize(Q4_0).save(tmp_path / "out", format="gguf")
    assert any("no mmproj file" in notice and "tokenizer=processor" in notice for notice in saved.notices)
    assert [path.name for path in saved.path.glob("*.gguf")] == ["model.gguf"] and "mmproj" not in saved.usage
