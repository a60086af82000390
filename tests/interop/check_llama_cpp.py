"""llama.cpp tokenizes, scores and chats with our GGUF files as we do, and we do so with llama-quantize's."""

import json
import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.gguf import header, vocabulary
from qworkbench.formats.gguf.generation import FILL_IN_KEYS, STOPS_BY_NAME
from qworkbench.formats.gguf.tokenizer_check import SENTENCES
from qworkbench.formats.gguf.writer import write_gguf
from qworkbench.planning.ceiling import preset_bytes
from qworkbench.recipe.presets import PRESETS
from tests.formats.test_gguf import LLAMA3, TEXT, rewritten, sentencepiece
from tests.formats.test_gguf_settings import CHAT, SAMPLED, keys_of, llama_tokenizer, saved_with, with_tokens
from tests.interop.tools import SIZES, SMOL, execute, found
from tests.support.helpers import WIKITEXT, study_of
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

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


def their_ids(file, text, *options):
    return json.loads(
        llama("llama-tokenize", file, "-f", text, "--ids", "--no-escape", "--log-disable", *options).stdout
    )


def cut(file, text, *options):
    (sample := file.with_name("sample.txt")).write_bytes(text.encode())
    return their_ids(file, sample, *options)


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
    sample = TEXT + "".join(SENTENCES) + text.read_text(encoding="utf-8")
    assert cut(folder / "model.gguf", sample) == tokenizer.encode(sample)


@pytest.mark.parametrize("name", [*vocabulary.RULES, *vocabulary.CASED_RULES, *vocabulary.ALIASES])
def test_we_read_each_name_of_a_rule_as_it_does(name, smol, tmp_path):
    """With a real vocabulary and one more word, which no merges lead to."""
    tokens = header.read_header(smol[1])[0]["tokenizer.ggml.tokens"]
    keys = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
    keys |= {"tokenizer.ggml.tokens": [*tokens[:16], "Ġzzzebra", *tokens[17:]]}
    keys["tokenizer.ggml.token_type"] = [vocabulary.CONTROL] * 16 + [vocabulary.NORMAL] * (len(tokens) - 16)
    file = rewritten(smol[1], tmp_path / "x.gguf", keys)
    cased = vocabulary.ALIASES.get(name, name) in vocabulary.CASED_RULES  # it follows those only in ASCII
    sample = "A zzzebra. JavaScript's 'S " + "".join(s for s in SENTENCES if s.isascii() or not cased)
    assert cut(file, sample) == vocabulary.tokenizer_from(header.read_header(file)[0]).encode(sample)
    file.unlink()


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}"), "<s> " + TEMPLATE], ids=range(3)
)
def test_it_cuts_sentencepiece_chats_as_the_source_does_unless_a_notice_says_not(legacy, template, tmp_path):
    tokenizer = llama_tokenizer(template, legacy=legacy)
    saved = saved_with(tmp_path, tokenizer)
    text = tokenizer.apply_chat_template(CHAT, chat_template=keys_of(saved)["tokenizer.chat_template"], tokenize=False)
    alike = cut(saved.path / "model.gguf", text, "--no-bos") == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert alike == (not any("cuts chats" in notice for notice in saved.notices)) and (alike or legacy)
    lead = " " * any("begin a plain prompt with a space" in notice for notice in saved.notices)
    assert cut(saved.path / "model.gguf", lead + "the city") == tokenizer.encode("the city")


def quantized_bytes(floats, preset, *options):
    log = execute(found("LLAMA_CPP") / "llama-quantize", "--dry-run", *options, floats, preset).stderr
    return float(re.findall(r"quant size += +([\d.]+) MiB", log)[0]) * 2**20


def started(file):
    """Its log. It writes for a while, since it may exit before the last lines are out."""
    return llama("llama-completion", file, "-p", "a", "-n", 100, "--ignore-eos", "-no-cnv", "-t", 1, "-v").stderr


@pytest.mark.parametrize(
    "names",
    [
        [*STOPS_BY_NAME, "<a>", "<b>", "<c>", "<d>", "<e>"],
        [*(names[-1] for names in FILL_IN_KEYS.values()), "<a>", "<b>"],
    ],
    ids=["spare keys", "filling in"],
)
def test_it_stops_at_every_stop_token(names, tmp_path):
    stops = [*range(400, 400 + len(names))]
    log = started(saved_with(tmp_path, with_tokens(*names), eos_token_id=stops).path / "model.gguf")
    assert {int(stop) for stop in re.findall(r"EOG token += (\d+)", log)} == {1, *stops}


def test_it_stops_at_a_real_vocabularys_other_tokens(smol, tmp_path):
    model = tiny_model(vocab_size=len(smol[0].tokenizer))
    model.generation_config.eos_token_id = [0, 3, 4, 5]
    saved = (
        qw.Study(model, tokenizer=smol[0].tokenizer)
        .quantize(qw.Recipe(method="rtn", grid="q8_0"))
        .save(tmp_path / "out")
    )
    assert {*re.findall(r"EOG token += (\d+)", started(saved.path / "model.gguf"))} == {*"02345"}


def test_it_samples_as_the_model_says(tmp_path):
    log = started(saved_with(tmp_path, **SAMPLED).path / "model.gguf")
    settings = ("temp = 0.500", "top_k = 7", "top_p = 0.750", "min_p = 0.125", "repeat_penalty = 1.250")
    assert all(setting in log for setting in (*settings, "repeat_last_n = 128"))
    assert re.search(r"sampler chain: .*penalties.*temp.*top-k.*top-p.*min-p", log)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 1, "num_attention_heads": 4}),
        (
            "qwen2",
            {"hidden_size": 192, "num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True},
        ),
        ("gpt2", {"num_hidden_layers": 9}),
    ],
)
def test_each_preset_is_the_size_of_llama_quantizes(family, config, text, tmp_path):
    """A dry run prints the total of the tensors, to 0.01 MiB. One real file shows that the header is right too."""
    study = study_of(tiny_model(family, **SIZES | config))
    write_gguf(study.original, floats := tmp_path / "model.gguf")
    quantize, matrix = found("LLAMA_CPP") / "llama-quantize", tmp_path / "matrix.gguf"
    llama("llama-imatrix", floats, "-f", text, "-c", 64, "--chunks", 1, "--no-ppl", "-o", matrix)

    tensor_bytes = partial(quantized_bytes, floats)
    execute(quantize, floats, real := tmp_path / "real.gguf", "Q4_K_M")
    ours = {preset: preset_bytes(preset, study.original, study.structure) for preset in PRESETS}
    assert ours["Q4_K_M"] == pytest.approx(real.stat().st_size, abs=256)
    for preset in PRESETS:
        theirs = min(tensor_bytes(preset), tensor_bytes(preset, "--imatrix", matrix)) - tensor_bytes("Q4_K_M")
        assert ours[preset] - ours["Q4_K_M"] == pytest.approx(theirs, abs=0.011 * 2**20), preset


def test_it_scores_a_file_that_was_fitted_to_a_size_as_we_do(text, tmp_path):
    variant = study_of(tiny_model(**SIZES | {"initializer_range": 0.08})).quantize(qw.Recipe(size="IQ3_XS"))
    assert_scores_alike(variant, variant.save(tmp_path / "out").path / "model.gguf", text, length=128, chunks=8)
