"""llama.cpp tokenizes, scores and chats with our GGUF files as we do, and we do so with llama-quantize's."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.gguf import vocabulary
from tests.interop.tools import SIZES, execute, found
from tests.support import WIKITEXT, study_of
from tests.test_gguf import LLAMA3, TEXT, sentencepiece
from tests.tiny import tiny_model, tiny_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = os.environ.get("OMP_NUM_THREADS", "2")


def llama(program, file, *options):
    return execute(found("LLAMA_CPP") / program, "-m", file, *options, input="")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    assert WIKITEXT, "QWORKBENCH_WIKITEXT2 has to name a folder with wiki.test.raw."
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(Path(WIKITEXT, "wiki.test.raw").read_text(encoding="utf-8")[:20_000].strip(), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    variant = qw.Study(SMOL, device="cpu").quantize(qw.Recipe(method="rtn", grid="q4_0"))
    return variant, variant.save(tmp_path_factory.mktemp("smol") / "out").path / "model.gguf"


def their_ids(file, text):
    return json.loads(llama("llama-tokenize", file, "-f", text, "--ids", "--no-escape", "--log-disable").stdout)


@torch.no_grad()
def assert_scores_alike(variant, file, text, length=512, chunks=4):
    """By its protocol: disjoint chunks, each starting with BOS if the model adds one, and scored in the second half."""
    log = llama("llama-perplexity", file, "-f", text, "-c", length, "--chunks", chunks, "-t", THREADS, "--no-escape")
    # It may exit before its log is all written, so take the last running figure that is there.
    done, theirs = re.findall(r"\[(\d+)\](\d+\.\d+),", log.stdout)[-1]
    chunks, theirs = int(done), float(theirs)
    ids = torch.tensor(variant.tokenizer.encode(text.read_text(encoding="utf-8"))[: chunks * length]).view(chunks, -1)
    if ids[0, 0] == variant.tokenizer.bos_token_id:
        ids[:, 0] = ids[0, 0]
    losses = [
        torch.nn.functional.cross_entropy(variant.model(row[None]).logits[0, length // 2 : -1], row[length // 2 + 1 :])
        for row in ids
    ]
    print(file, ours := float(torch.stack(losses).mean().exp()), theirs)
    assert ours == pytest.approx(theirs, rel=0.01)


def test_it_tokenizes_a_real_text_alike(smol, text):
    assert their_ids(smol[1], text) == smol[0].tokenizer.encode(text.read_text(encoding="utf-8"))


def test_it_scores_a_real_model_within_1_percent(smol, text):
    assert_scores_alike(*smol, text)


def test_it_chats_through_the_template_and_stops(smol):
    question = "What is the capital of France?"
    options = ["--jinja", "-cnv", "--single-turn", "--temp", 0, "-n", 200, "-c", 512, "-t", THREADS]
    output = llama("llama-completion", smol[1], "-p", question, *options).stdout
    print(output)
    assert smol[0].chat(question, temperature=0).text[:30] in output and "[end of text]" in output


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_we_score_llama_quantizes_files_as_it_does(kind, text, tmp_path):
    floats = qw.load(SMOL, device="cpu").save(tmp_path / "float", format="gguf").path / "model.gguf"
    execute(found("LLAMA_CPP") / "llama-quantize", floats, file := tmp_path / "theirs.gguf", kind, THREADS)
    assert_scores_alike(qw.load(file, device="cpu"), file, text)


@pytest.mark.parametrize(
    ("family", "config", "grid"),
    [
        (
            "llama",
            {"attention_bias": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
            "q4_k",
        ),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}, "q8_0"),
        ("qwen2", {"tie_word_embeddings": True}, "q4_1"),
        ("qwen3", {"head_dim": 128}, "q6_k"),
        ("gpt2", {}, "q5_0"),
    ],
)
def test_it_scores_each_family_and_grid_as_we_do(family, config, grid, text, tmp_path):
    variant = study_of(tiny_model(family, **SIZES | {"initializer_range": 0.08}, **config)).quantize(
        qw.Recipe(grid=grid)
    )
    assert_scores_alike(variant, variant.save(tmp_path / "out").path / "model.gguf", text, length=128, chunks=8)


@pytest.mark.parametrize("rule", [*vocabulary.RULES, "pieces"])
def test_it_cuts_text_by_each_rule_as_we_do(rule, text, tmp_path):
    tokenizer = sentencepiece() if rule == "pieces" else tiny_tokenizer(adds_bos=rule == "llama-bpe")
    if rule != "pieces":
        tokenizer.backend_tokenizer.pre_tokenizer = vocabulary._splitter(rule)
    folder = (
        qw.Study(tiny_model(), tokenizer=tokenizer)
        .quantize(qw.Recipe(method="rtn", grid="q8_0"))
        .save(tmp_path / "out")
        .path
    )
    sample = TEXT + text.read_text(encoding="utf-8")
    (tmp_path / "sample.txt").write_text(sample, encoding="utf-8")
    assert their_ids(folder / "model.gguf", tmp_path / "sample.txt") == tokenizer.encode(sample)
