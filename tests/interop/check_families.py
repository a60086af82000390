"""llama.cpp gives the token ids and the logits that we do, for every family; and a wrong layout would show."""

from dataclasses import replace
from unittest import mock

import gguf
import pytest
import torch

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from qworkbench.formats.gguf import layout, parts
from qworkbench.formats.gguf.architectures import family_of
from qworkbench.formats.gguf.tokenizer_check import SENTENCES
from qworkbench.formats.gguf.writer import write_gguf
from qworkbench.kernels import dispatch
from qworkbench.planning.ceiling import preset_bytes
from qworkbench.recipe.presets import PRESETS
from tests.interop.check_llama_cpp import THREADS, cut, llama, quantized_bytes
from tests.interop.tools import execute, found
from tests.support.gguf_cases import CASES, study_for
from tests.support.helpers import logits
from tests.support.releases import vision_model
from tests.support.tiny import tiny_tokenizer

MOST_KL = 0.01
TEXT = read_builtin(True)[:220].strip()
Q5_0 = qw.Recipe(method="rtn", grid="q5_0")


@pytest.fixture(autouse=True)
def plain_products():
    """Kernels take long to compile, and round their inputs."""
    with mock.patch.dict(dispatch.BACKENDS, clear=True):
        yield


def kl_in_llama_cpp(variant, file, text=TEXT):
    """From our logits to its own, averaged over every token of the text."""
    llama("llama-results", file, "-p", text, "-o", out := file.with_name("results"), "-c", 512, "-t", THREADS)
    results = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    assert results["tokens"].tolist() == variant.tokenizer.encode(text)
    ours = logits(variant.model, results["tokens"].long()[None])[0].log_softmax(-1)
    theirs = results["logits"].view_as(ours).log_softmax(-1)
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def written(variant, folder):
    write_gguf(variant.loaded, file := folder / "model.gguf")
    return file


def mistakes(model):
    """By name, a patch that makes the writer slip: in a family's record, or in one tensor's order or values."""
    family, tensors, arranged = family_of(model.config), layout.file_layout(model), layout._arranged
    for flag, applies in (("gains_from_zero", True), ("neighbours", family.rope and family.name != "granitemoehybrid")):
        if applies and (flag != "neighbours" or any(".attn_k." in tensor.name for tensor in tensors)):
            wrong = replace(family, **{flag: not getattr(family, flag)})
            yield flag, mock.patch.object(layout, "family_of", return_value=wrong)
    ordered = [t for t in tensors if t.name.endswith(".weight") and (t.rows is not None or t.columns is not None)]
    for kind in sorted({t.name.split(".")[-2] for t in ordered} & {"attn_qkv", "attn_gate", "ssm_out", "ssm_conv1d"}):

        def unordered(tensor, *others, kind=kind):
            tensor = arranged(tensor, *others)
            rows, columns = (order if order is None else order.sort()[0] for order in (tensor.rows, tensor.columns))
            return replace(tensor, rows=rows, columns=columns) if f".{kind}." in tensor.name else tensor

        if (family.name, kind) != ("qwen3_next", "attn_gate"):  # its rows are in order already
            yield kind, mock.patch.object(layout, "_arranged", unordered)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_our_logits_and_would_not_after_a_mistake(case, tmp_path):
    variant = study_for(case).quantize(Q5_0)
    right, wrong = kl_in_llama_cpp(variant, written(variant, tmp_path)), {}
    for name, mistake in mistakes(variant.model) if CASES[case][0] == case else ():
        with mistake:
            wrong[name] = round(kl_in_llama_cpp(variant, written(variant, tmp_path)), 3)
    print(f"{case}: KL {right:.5f}; with mistakes {wrong}")
    assert right < MOST_KL < min(wrong.values(), default=1)


def test_it_runs_a_real_gpt_neox(tmp_path):
    variant = qw.Study("EleutherAI/pythia-70m", device="cpu").quantize(qw.Recipe(method="rtn", grid="q8_0"))
    file, sample = written(variant, tmp_path), "".join(SENTENCES) + read_builtin(True)[:5000]
    assert cut(file, sample) == variant.tokenizer.encode(sample)
    print(kl := kl_in_llama_cpp(variant, file, read_builtin(True)[:1500].strip()))
    assert kl < MOST_KL


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_it_runs_the_language_model_of_one_with_vision(family, tmp_path):
    variant = qw.Study(vision_model(family), tokenizer=tiny_tokenizer(), device="cpu").quantize(Q5_0)
    assert kl_in_llama_cpp(variant, written(variant, tmp_path)) < MOST_KL


def test_it_reads_our_parts_and_we_read_its(tmp_path):
    variant = study_for("mixtral").quantize(Q5_0)
    with mock.patch.object(parts, "PART_BYTES", 300_000):
        first = parts.written_parts(written(variant, tmp_path))[0]
    assert "-00001-of-" in first.name and kl_in_llama_cpp(variant, first) < MOST_KL
    (theirs := tmp_path / "theirs").mkdir()
    split = found("LLAMA_CPP") / "llama-gguf-split"
    execute(split, "--merge", first, tmp_path / "whole.gguf")
    execute(split, "--split-max-tensors", 7, "--no-tensor-first-split", tmp_path / "whole.gguf", theirs / "m")
    torch.testing.assert_close(logits(qw.load(theirs, device="cpu").model), logits(variant.model))


WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 9}


@pytest.mark.filterwarnings("ignore:.*held as floats")
@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("mixtral", WIDE | {"num_local_experts": 8}),
        ("deepseek_v3", WIDE),
        ("qwen3_5_moe_text", WIDE | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 3}),
        ("qwen3_next", {"hidden_size": 256}),
        ("gemma4_text", {"hidden_size": 256, "hidden_size_per_layer_input": 64}),
        ("gemma3n_text", {"hidden_size": 256}),
        ("gpt_oss", {"hidden_size": 256}),
        ("nemotron_h-dense", {"hidden_size": 256}),
    ],
)
def test_presets_are_the_size_of_llama_quantizes_and_its_files_are_read(case, config, tmp_path):
    study = study_for(case, **config)
    write_gguf(study.original, floats := tmp_path / "model.gguf")
    execute(found("LLAMA_CPP") / "llama-quantize", floats, real := tmp_path / "real.gguf", "Q4_K_M", THREADS)
    ours = {preset: preset_bytes(preset, study.original, study.structure) for preset in PRESETS}
    assert ours["Q4_K_M"] == pytest.approx(real.stat().st_size, abs=512)
    matrix, usual = tmp_path / "matrix.gguf", quantized_bytes(floats, "Q4_K_M")
    (text := tmp_path / "text.txt").write_text(TEXT * 2, encoding="utf-8")
    llama("llama-imatrix", floats, "-f", text, "-c", 64, "--chunks", 1, "--no-ppl", "-o", matrix, "-t", THREADS)
    theirs = {p: min(quantized_bytes(floats, p), quantized_bytes(floats, p, "--imatrix", matrix)) for p in PRESETS}
    gaps = {preset: ours[preset] - ours["Q4_K_M"] - (theirs[preset] - usual) for preset in PRESETS}
    assert {preset: gap for preset, gap in gaps.items() if abs(gap) > 0.011 * 2**20} == {}
    assert kl_in_llama_cpp(qw.load(real, device="cpu"), real) < 5 * MOST_KL  # it is deeper, and rounds its inputs more
