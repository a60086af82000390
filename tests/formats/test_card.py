"""A model card's figures come from held-out text and carry their caveats. What users wrote is inert in it."""

import pytest
from markdown_it import MarkdownIt

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from tests.support.helpers import study_of

SEEN, UNSEEN, OTHER = (read_builtin(True)[start : start + 3000] for start in (0, 20_000, 40_000))


@pytest.fixture
def variant(study):
    study.calibrate([SEEN], samples=8, seq_len=64)
    return study.quantize(name="gptq")


def card(variant, tmp_path):
    return (variant.save(tmp_path / "out", overwrite=True).path / "README.md").read_text(encoding="utf-8")


def measure(study, text):
    return study.perplexity(text=[text], seq_len=64, windows=2)


@pytest.mark.parametrize("since", ["nothing", "recalibrating", "recalibrating and reopening"])
def test_a_score_on_a_variants_own_calibration_is_never_its_figure(study, variant, tmp_path, since):
    if since != "nothing":
        study.calibrate([UNSEEN], samples=8, seq_len=64)
    if "reopening" in since:
        study = qw.Study.open(study.save(tmp_path / "study"))
        variant = study.variants["gptq"]
    assert any("overlaps the calibration" in notice for notice in measure(study, SEEN).notices)
    assert "not measured" in card(variant, tmp_path)
    fair = measure(study, UNSEEN)["gptq"]
    measure(study, SEEN)
    text = card(variant, tmp_path)
    assert f"| This one | {fair.perplexity:.3f} |" in text and "overlaps" not in text


def test_a_card_keeps_to_its_text_unless_the_default_one_is_scored(study, variant, tmp_path):
    own = measure(study, UNSEEN)["gptq"]
    study.perplexity(text=["Hello world, short."])
    assert f"| This one | {own.perplexity:.3f} |" in card(variant, tmp_path)
    variant = study.quantize(qw.Recipe(method="rtn"))
    measure(study, UNSEEN)
    usual = study.perplexity(seq_len=32, windows=2)[variant.name]
    study.perplexity(text=["Hello world, short."]), measure(study, UNSEEN)
    assert f"| This one | {usual.perplexity:.3f} |" in card(variant, tmp_path)


def test_a_loaded_checkpoint_gets_a_figure_only_where_its_calibration_is_known(variant, tmp_path):
    study = study_of()
    loaded = study.add(qw.load(variant.save(tmp_path / "first").path))
    study.calibrate([OTHER], samples=8, seq_len=64)
    measure(study, SEEN)
    study.calibrate([SEEN], samples=8, seq_len=64)
    measure(study, SEEN)
    assert "not measured" in card(loaded, tmp_path)
    fair = measure(study, UNSEEN)[loaded.name]
    assert f"| This one | {fair.perplexity:.3f} |" in card(loaded, tmp_path)


def test_a_figure_of_another_tools_checkpoint_says_that_its_calibration_is_unknown(study, variant, tmp_path):
    folder = variant.save(tmp_path / "theirs").path
    (folder / "qworkbench.json").unlink()
    theirs = study.add(qw.load(folder), name="theirs")
    measure(study, UNSEEN)
    assert "may have calibrated it on" in card(theirs, tmp_path)
    assert "may have calibrated it on" not in card(variant, tmp_path)


def test_a_figure_keeps_its_caveats_through_a_load_and_another_save(study, variant, tmp_path):
    assert "scored whole" in study.perplexity(text=[UNSEEN[:100]]).notices[0]
    again = qw.load(variant.save(tmp_path / "first").path)
    assert "scored whole" in card(again, tmp_path).partition("## Quality")[2].partition("## Recipe")[0]


def test_names_from_users_text_are_inert(study, tmp_path):
    name = "held <u>_x_ [l](z) `a` *b* &amp; ![i](z).txt"
    for folder, text in {"calibration": SEEN[:300], "measure": UNSEEN[:100]}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(text, encoding="utf-8")
    study.calibrate(tmp_path / "calibration" / name, seq_len=64)
    variant = study.quantize()
    study.perplexity(text=tmp_path / "measure" / name)
    parts = [part for block in MarkdownIt().parse(card(variant, tmp_path)) for part in block.children or [block]]
    assert not {part.type for part in parts} & {"html_inline", "html_block", "link_open", "image", "em_open"}
    shown = "".join(part.content for part in parts)
    assert f"only enough in {name} for" in shown and f"{name} is shorter than" in shown
