"""What a GGUF file and its Modelfile carry besides weights. tests/interop asks llama.cpp and Ollama themselves."""

import json

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

import qworkbench as qw
from qworkbench.formats.gguf import header, vocabulary
from qworkbench.formats.gguf.generation import generation_from
from qworkbench.formats.gguf.go_template import REFUSED, UNWRITTEN, go_template
from qworkbench.formats.gguf.tokenizer_check import fitted_tokenizer
from qworkbench.formats.gguf.vocabulary import backend_from
from tests.formats.test_gguf import Q4_0, TEXT, rewritten, sentencepiece
from tests.support.templates import NUMBERED, STYLES
from tests.support.tiny import TEMPLATE, VOCABULARY, save_tiny, tiny_model, tiny_tokenizer

CHAT = [
    {"role": "user", "content": "the city"},
    {"role": "assistant", "content": "été"},
    {"role": "user", "content": "你好"},
]
SAMPLED = {"do_sample": True, "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}


def saved_with(folder, tokenizer=None, family="llama", **generation):
    model = tiny_model(family, num_hidden_layers=1, head_dim=16)
    model.generation_config.update(**generation)
    variant = qw.Study(model, tokenizer=tokenizer or tiny_tokenizer(), device="cpu").quantize(Q4_0)
    return variant.save(folder / "out", format="gguf")


def keys_of(saved):
    return header.read_header(saved.path / "model.gguf")[0]


def with_tokens(*names):
    """The tiny tokenizer, with these special tokens in place of its last ones."""
    state = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    words = {word: index for word, index in state["model"]["vocab"].items() if index < 400}
    state["model"] |= {"vocab": words, "merges": [pair for pair in state["model"]["merges"] if "".join(pair) in words]}
    backend = Tokenizer.from_str(json.dumps(state))
    backend.add_special_tokens([*names])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def llama_tokenizer(template=TEMPLATE, **settings):
    model = json.loads(sentencepiece().backend_tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return LlamaTokenizer(vocab=model["vocab"], merges=merges, chat_template=template, **settings)


def stops_in(keys):
    places = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    return {place: keys[key] for place in places if (key := f"tokenizer.ggml.{place}_token_id") in keys}


def test_no_key_is_spent_on_a_stop_token_that_llama_cpp_knows_by_name(tmp_path):
    tokenizer = with_tokens("<|endoftext|>", "<a>", "<reponame>", "<b>", "<c>")
    saved = saved_with(tmp_path, tokenizer, eos_token_id=[400, 401, 402, 403, 404])
    assert stops_in(keys_of(saved)) == {"eos": 1, "eot": 401, "fim_rep": 402, "eom": 403, "fim_pad": 404}
    assert saved.notices == ()
    assert all(f'PARAMETER stop "{stop}"\n' in (saved.path / "Modelfile").read_text() for stop in ("<c>", "</s>"))


def test_stop_tokens_beyond_the_keys_are_named(tmp_path):
    saved = saved_with(
        tmp_path, with_tokens(*(f"<{n}>" for n in range(5)), "<|file_sep|>"), eos_token_id=[*range(400, 405)]
    )
    assert sorted(stops_in(keys_of(saved)).values()) == [1, 400, 401, 402, 403]
    assert ["the stop tokens '<4>'," in notice for notice in saved.notices] == [True]


def test_sampling_settings_reach_the_file_and_the_modelfile_and_the_rest_are_named(tmp_path):
    saved = saved_with(tmp_path, **SAMPLED, no_repeat_ngram_size=3)
    fields = gguf.GGUFReader(saved.path / "model.gguf").fields
    expected = {"temp": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "penalty_repeat": 1.25, "penalty_last_n": 128}
    assert {key: fields[f"general.sampling.{key}"].contents() for key in expected} == expected
    assert fields["general.sampling.top_k"].types == [gguf.GGUFValueType.INT32]
    lines = ["temperature 0.5", "top_k 7", "top_p 0.75", "min_p 0.125", "repeat_penalty 1.25", "repeat_last_n 128"]
    assert {f"PARAMETER {line}" for line in lines} <= {*(saved.path / "Modelfile").read_text().splitlines()}
    assert ["no key for no_repeat_ngram_size of" in notice for notice in saved.notices] == [True]

    foreign = rewritten(saved.path / "model.gguf", tmp_path / "x.gguf", {"qworkbench.generation_config": None})
    assert SAMPLED.items() <= qw.load(foreign).model.generation_config.to_dict().items()


def test_a_model_that_does_not_sample_or_penalize_does_neither_elsewhere(tmp_path):
    saved = saved_with(tmp_path, do_sample=False)
    assert keys_of(saved)["general.sampling.temp"] == 0
    assert "PARAMETER repeat_penalty 1.0\nPARAMETER temperature 0.0\n" in (saved.path / "Modelfile").read_text()


def test_named_templates_are_all_in_the_file(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = templates = {"default": TEMPLATE, "tool_use": "{{ tools }}" + TEMPLATE}
    saved = saved_with(tmp_path, tokenizer)
    assert keys_of(saved)["tokenizer.chat_template.tool_use"] == templates["tool_use"]
    assert qw.load(saved.path).tokenizer.chat_template == templates
    assert ["without its tools" in notice for notice in saved.notices] == [True]


def test_the_licence_goes_from_the_model_card_to_the_file_and_on_to_the_next(tmp_path):
    card = "---\nlicense: other\nlicense_name: own-1.0\nlanguage:\n- en\n- fr\n---\n# Tiny"
    (save_tiny(tmp_path / "tiny", num_hidden_layers=1) / "README.md").write_text(card)
    first = qw.Study(tmp_path / "tiny", device="cpu").quantize(Q4_0).save(tmp_path / "first")
    second = qw.load((first.path / "model.gguf").rename(tmp_path / "alone.gguf")).save(tmp_path / "second")
    found = [keys_of(second)[f"general.{key}"] for key in ("license", "license.name", "languages")]
    assert found == ["other", "own-1.0", ["en", "fr"]]


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")], ids=["bos", "text"])
def test_chats_are_cut_alike_where_only_the_start_of_a_text_gets_a_space(template, tmp_path):
    tokenizer = llama_tokenizer(template, legacy=False)
    saved = saved_with(tmp_path, tokenizer)
    keys, expected = keys_of(saved), tokenizer.apply_chat_template(CHAT)["input_ids"]
    text = tokenizer.apply_chat_template(CHAT, chat_template=keys["tokenizer.chat_template"], tokenize=False)
    assert vocabulary.backend_from(keys).encode(text, add_special_tokens=False).ids == expected
    assert ["begin a plain prompt with a space" in notice for notice in saved.notices] == [True]
    again = qw.load(saved.path).tokenizer
    assert (again.encode(TEXT), again.apply_chat_template(CHAT)["input_ids"]) == (tokenizer.encode(TEXT), expected)


def stripping():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(AddedToken("<|end|>", rstrip=True, special=True))
    return tokenizer


def composing():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def without_bos_in_chats():
    tokenizer = tiny_tokenizer(adds_bos=True)
    tokenizer.chat_template = TEMPLATE.removeprefix("{{ bos_token }}")
    return tokenizer


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: llama_tokenizer(None, legacy=False), "text beside special tokens such as"),
        (stripping, "such as 'the <|end|> city"),
        (composing, "(NFC)"),
        (without_bos_in_chats, "put BOS before chats too"),
    ],
)
def test_a_difference_that_no_key_can_mend_is_named(make, words):
    assert [words in notice for notice in fitted_tokenizer(make(), VOCABULARY)[1]] == [True]


def test_a_tokenizer_that_would_cut_ordinary_text_wrongly_is_refused(tmp_path):
    folding, framing, unmerged = sentencepiece(), tiny_tokenizer(), llama_tokenizer()
    folding.backend_tokenizer.normalizer = normalizers.NFKC()
    frame = processors.TemplateProcessing(single="<s> <s> $A", special_tokens=[("<s>", 0)])
    framing.backend_tokenizer.post_processor = frame
    unmerged = LlamaTokenizer(vocab=unmerged.get_vocab(), merges=[])  # llama.cpp would merge them all the same
    for tokenizer, words in (
        (folding, "cuts text in another way"),
        (framing, "than BOS"),
        (unmerged, "would cut text"),
    ):
        with pytest.raises(qw.QWorkbenchError, match=words):
            saved_with(tmp_path, tokenizer)
        assert not (tmp_path / "out").exists()


def test_llama_3s_rule_takes_words_whole_only_if_the_tokenizer_does():
    for whole, name in ((False, "dbrx"), (True, "llama-bpe")):
        state = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
        state["model"]["vocab"]["Ġzebra"], state["model"]["ignore_merges"] = VOCABULARY - 1, whole
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(state)))
        tokenizer.backend_tokenizer.pre_tokenizer = vocabulary._splitter("llama-bpe")
        keys = fitted_tokenizer(tokenizer, VOCABULARY)[0]
        assert keys["tokenizer.ggml.pre"] == name
        assert vocabulary.tokenizer_from(keys).encode("a zebra") == tokenizer.encode("a zebra")


def test_a_splitting_rule_is_known_or_refused_and_never_guessed(tmp_path):
    file = saved_with(tmp_path).path / "model.gguf"

    def named(rule):
        return qw.load(rewritten(file, tmp_path / "x.gguf", {"tokenizer.ggml.pre": rule})).tokenizer.backend_tokenizer

    for rule, words in (("tekken", ["Camel", "Case", "1", "2"]), ("falcon3", ["CamelCase", "12"])):
        assert [word for word, _ in named(rule).pre_tokenizer.pre_tokenize_str("CamelCase12")] == words
    for rule, message in (("kimi-k2", "'kimi-k2', which is not known here. Load"), (None, "--pre-tokenizer")):
        with pytest.raises(qw.QWorkbenchError, match=message):
            named(rule)


def template_for(style, **options):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = STYLES.get(style, style)
    return go_template(tokenizer, **options)


def test_ollamas_template_has_what_each_style_needs():
    assert r'You say \"\"\"hi\"\"\" {{\U000000a0é.</s>\n<s>user\n" }}' in template_for("default system prompt")
    assert '"</s>[INST]" }}{{- $system.Content }}' in template_for("system in the last turn")
    assert "currentDate" in template_for("dated") and "$think }}" in template_for("thinking")
    assert template_for("no system").count(REFUSED) > template_for("plain").count(REFUSED)
    assert '"<s>user: "' in template_for("plain") and "<s>" not in template_for("plain", bos="<s>")


def test_a_template_that_ollama_cannot_be_given_stops_a_chat_there(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = NUMBERED
    saved = saved_with(tmp_path, tokenizer)
    assert f'FROM ./model.gguf\nTEMPLATE """{UNWRITTEN}"""\n' in (saved.path / "Modelfile").read_text()
    assert ["a chat stops with an error" in notice for notice in saved.notices] == [True]


@pytest.mark.parametrize(
    ("tokens", "stops"), [(["a", "</s>", "<|end|>"], [1, 2]), (["a", "<|return|>", "<|end|>", "<|call|>"], [1, 3])]
)
def test_another_tools_file_stops_where_llama_cpp_would(tokens, stops):
    assert generation_from({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 1}).eos_token_id == stops


@pytest.mark.parametrize(("name", "ids"), [("Phi-3 mini", [2, 0]), ("other", [2, 1, 0])])
def test_spaces_after_special_tokens_are_stripped_for_phi_3_alone(name, ids):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "Ċ", "<|user|>"], "token_type": [1, 1, 3], "merges": []}
    backend = backend_from({"general.name": name} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert backend.encode("<|user|>\na").ids == ids
