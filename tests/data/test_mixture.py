"""The default calibration."""

import ast
import re
import sys
import sysconfig
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

import qworkbench as qw
from qworkbench.data import prompts, wikitext
from qworkbench.data.builtin import read_builtin
from qworkbench.data.calibration import at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import make_evaluation
from qworkbench.data.mixture import installed_code
from qworkbench.data.mixture.chats import chat_windows, chats_as_text
from qworkbench.data.mixture.installed_code import code_pieces
from qworkbench.data.mixture.packing import text_windows
from qworkbench.data.mixture.texts import labelled_pieces, pieces
from qworkbench.data.mixture.windows import SHARES, mix
from qworkbench.data.overlap import overlap_notices
from qworkbench.data.scoring.texts import FOLDER, TEXT_KINDS, scoring_prompts
from qworkbench.data.tokens import encode, spread
from tests.support.helpers import ROOT
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

MAIN_KINDS = {"prose", "code", "languages", "chats"}
WITH_TOOLS = (
    "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)
# As Gemma's does, it refuses a system prompt, and turns that do not alternate.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TEMPLATE
)


def study_with(template=TEMPLATE, adds_bos=False):
    tokenizer = tiny_tokenizer(adds_bos=adds_bos)
    tokenizer.chat_template = template
    return qw.Study(tiny_model(max_position_embeddings=2048), tokenizer=tokenizer, device="cpu")


@pytest.fixture(scope="module")
def loaded():
    return study_with().original


def all_chats(template):
    loaded = study_with(template).original
    return loaded.tokenizer.batch_decode(list(chat_windows(loaded, 2048)))


@pytest.fixture
def read_code_afresh():
    code_pieces.cache_clear()
    yield
    code_pieces.cache_clear()


def test_the_default_is_the_mixture_and_leaves_wikitext_alone(study, monkeypatch, tmp_path):
    monkeypatch.setenv(wikitext.VARIABLE, str(tmp_path))  # to read it would be an error
    calibration = study.calibrate()
    assert "mixture" in calibration.text and not calibration.notices
    assert [len(window) for window in calibration.windows] == [128] * 32
    assert study.calibrate("Mixture").hash == calibration.hash


def test_the_mixture_is_not_for_scoring(study):
    with pytest.raises(qw.QWorkbenchError, match="only for calibration"):
        study.perplexity(text="mixture")


def test_each_kind_has_its_share_of_full_windows(loaded):
    mixture = mix(loaded, 2 * sum(SHARES.values()), 512)
    assert Counter(mixture.kinds) == {kind: 2 * share for kind, share in SHARES.items()}
    assert set(map(len, mixture.windows)) == {512}


@pytest.mark.parametrize("samples", [16, 24, 32, 64, 128])
def test_any_eight_that_a_caller_takes_are_still_a_mixture(loaded, samples):
    kinds = mix(loaded, samples, 16).kinds
    assert len(set(kinds[:8])) >= 4 and set(spread(kinds, 8)) >= MAIN_KINDS
    assert len(set(kinds[:4])) >= 3 and len(set(spread(kinds, 4))) >= 3


def test_the_fast_recipes_tokens_are_a_mixture():
    study = study_with()
    mixture, little = mix(study.original, 32, 512), at_most(study.calibrate(), 2048)
    kind_of = {tuple(window[:128]): kind for window, kind in zip(mixture.windows, mixture.kinds, strict=True)}
    counts = Counter(kind_of[window] for window in little.windows)
    assert all(abs(counts[kind] - 16 * share / sum(SHARES.values())) < 1 for kind, share in SHARES.items())


@pytest.mark.parametrize(("samples", "seq_len"), [(1, 2), (3, 5), (8, 16)])
def test_the_smallest_requests_are_met(study, samples, seq_len):
    assert [*map(len, study.calibrate(samples=samples, seq_len=seq_len).windows)] == [seq_len] * samples


def test_the_default_windows_show_most_languages(loaded):
    """This tokenizer spells other scripts byte by byte, so a language could easily crowd out the rest."""
    text = "".join(loaded.tokenizer.batch_decode(mix(loaded, 32, 512).windows))
    assert len({language for language, piece in labelled_pieces("languages") if piece[:10] in text}) >= 14


def test_pieces_take_turns_and_nothing_comes_twice(loaded):
    texts = ["\n".join(f"{name}{line}." for line in range(40)) for name in "ABC"]
    first, *later = loaded.tokenizer.batch_decode(list(text_windows(loaded, texts, 128, 30)))
    assert all(f"{name}0." in first for name in "ABC")
    lines = re.findall(r"[ABC]\d+\.", " ".join([first, *later]))
    assert len(lines) == len(set(lines)) > 110


def test_too_many_samples_are_not_made_up_with_code_alone():
    study = study_with()
    mixture = mix(study.original, 1000, 2048)
    assert mixture.kinds.count("code") == len(mixture.kinds) // 2
    with pytest.warns(qw.QWorkbenchWarning, match=f"for {len(mixture.kinds)} of 1000 samples. For more, give"):
        study.calibrate(samples=1000, seq_len=2048)


@pytest.mark.parametrize(("template", "adds_bos", "count"), [(TEMPLATE, True, 1), (None, True, 1), (None, False, 0)])
def test_a_window_has_bos_once_if_the_models_prompts_do(template, adds_bos, count):
    windows = study_with(template, adds_bos).calibrate(samples=8).windows
    assert {(window.count(0), window[0] == 0) for window in windows} == {(count, bool(count))}


def test_a_template_that_takes_tools_is_given_them():
    text = "".join(all_chats(WITH_TOOLS))
    assert "<tools>[{" in text and '<call>{"name": ' in text and "tool: {" in text
    assert "You can call these tools" not in text


@pytest.mark.parametrize("template", [TEMPLATE, STRICT], ids=["passes over tools", "strict"])
def test_other_templates_get_tools_as_json_in_turns(template):
    windows = all_chats(template)
    assert len(windows) >= 4 and all(window.startswith("<s>") for window in windows)
    assert 'assistant: {"name": ' in (text := "".join(windows)) and "user: Result: " in text
    assert "You are the game master" in text  # a system prompt


def test_a_base_model_reads_the_chats_as_text():
    study = study_with(None)
    calibration = study.calibrate(samples=8)
    assert "\nAssistant: " in "".join(study.tokenizer.batch_decode(calibration.windows)) and not calibration.notices


@pytest.mark.parametrize("named", [False, True])
def test_todays_date_in_a_template_does_not_reach_the_calibration(named):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + TEMPLATE
    loaded = study_with(given := {"default": template} if named else template).original
    assert loaded.tokenizer.decode(next(chat_windows(loaded, 64))).startswith("14 Mar 2025<s>")
    assert loaded.tokenizer.chat_template == given


def test_a_long_system_prompt_of_the_templates_own_leaves_room_for_the_chats():
    loaded = study_with("Be kind. " * 100 + TEMPLATE).original
    windows = loaded.tokenizer.batch_decode(list(chat_windows(loaded, 64)))
    assert len(set(windows)) > 30 and all(window.startswith("Be kind.") for window in windows)


def test_code_is_read_without_importing_it_or_its_licence(read_code_afresh, monkeypatch):
    monkeypatch.delitem(sys.modules, "networkx", raising=False)
    code = "\n".join(code_pieces())
    assert "def astar_path(" in code and "networkx" not in sys.modules
    assert len(code_pieces()) >= 0.75 * len(installed_code.FILES) and "Copyright" not in code


def test_no_code_is_ours_or_the_standard_librarys():
    packages = {name.partition("/")[0] for name in installed_code.FILES}
    assert not packages & {"qworkbench", *sys.stdlib_module_names} and all(map(find_spec, packages))


def test_missing_code_is_made_up_for_and_told_of(read_code_afresh, monkeypatch, study):
    monkeypatch.setattr(installed_code, "FILES", ("no_such_package/a.py", "torch/no_such_file.py"))
    with pytest.warns(qw.QWorkbenchWarning, match="has no code"):
        assert len(study.calibrate().windows) == 32


def written_text():
    return [*pieces("prose"), *pieces("languages"), *pieces("mathematics"), *chats_as_text()]


def scoring_texts():
    library = Path(sysconfig.get_path("stdlib"))
    modules = ["tarfile", "argparse", "ftplib", "heapq", "textwrap", "difflib", "calendar", "shutil", "statistics"]
    return {
        "held out": read_builtin(False),
        **{
            f"the scorecard's {kind}": "\n".join(text for _, text in labelled_pieces(kind, FOLDER))
            for kind in TEXT_KINDS
        },
        "manual": read_builtin(True),
        "code": "\n".join((library / f"{name}.py").read_text(encoding="utf-8") for name in modules),
    }


def phrases(text, length):
    words = re.findall(r"[^\W\d_]+", text.lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def test_the_mixture_shares_nothing_with_the_texts_that_are_scored(loaded):
    """The overlap notice allows 5%, so phrases are compared too."""
    whole = [*written_text(), *code_pieces()]
    calibration = Calibration("all of it", tuple(tuple(encode(loaded, piece)) for piece in whole), "")
    written = phrases("\n".join(written_text()), 8)
    for name, text in scoring_texts().items():
        assert not overlap_notices(calibration, make_evaluation([text], loaded, 128, None, 1)), name
        assert not written & phrases(text, 8), name


def test_no_question_that_is_scored_is_among_the_chats():
    statements = ast.parse((ROOT / "benchmarks" / "other_texts.py").read_text(encoding="utf-8")).body
    (listed,) = (each.value for each in statements if ast.unparse(each).startswith("QUESTIONS ="))
    asked = phrases("\n".join(chats_as_text()), 6)
    ours = scoring_prompts()
    scored = (
        *ast.literal_eval(listed),
        *prompts.BUILT_IN,
        *ours["chat"],
        *ours["json"],
        *(t["prompt"] for t in ours["tools"]),
    )
    assert not [each for each in scored if phrases(each, 6) & asked]


def test_a_checkpoint_from_the_mixture_is_known_not_to_have_seen_wikitext(study, tmp_path):
    study.calibrate(samples=4)
    saved = study.quantize(qw.Recipe(method="gptq")).save(tmp_path / "saved")
    study.calibrate("builtin", samples=4)
    variant = study.add(qw.load(saved.path, device="cpu"), name="loaded")
    (tmp_path / "wiki.test.raw").write_text(read_builtin(False)[:2000], encoding="utf-8")
    assert study.is_held_out(make_evaluation(tmp_path, study.original, 32, None, 1), variant)
    assert not study.is_held_out(make_evaluation([pieces("prose")[0]], study.original, 32, None, 1), variant)
