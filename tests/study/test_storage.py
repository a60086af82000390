"""A study that is saved and opened again, its report, and its CSV files."""

import csv
import re
import shutil

import pytest
import torch

import qworkbench as qw
from qworkbench.core.csv_files import write_csv
from qworkbench.formats.common import delta
from qworkbench.layers.embeddings import is_tied
from qworkbench.measures.common.measure import MEASURES
from qworkbench.models.loading.source import Source
from tests.support.helpers import ROOT, logits, study_of, use_every_measure
from tests.support.releases import vision_model
from tests.support.tasks import run_a_task
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.widgets.driving import HOSTILE

RTN = qw.Recipe(method="rtn", bits=3)


@pytest.fixture(scope="module")
def full(tiny_folder):
    study = qw.Study(tiny_folder)
    study.calibrate("builtin", samples=4, seq_len=64)
    use_every_measure(study, study.quantize(RTN, name=HOSTILE))
    run_a_task(study, HOSTILE)
    assert set(study.results.overview()) == set(MEASURES)
    return study


def test_every_result_and_vote_comes_back(full, tmp_path):
    again = qw.Study.open(full.save(tmp_path / "study"))
    assert (again.calibration, again.selection, again.arena.votes) == (
        full.calibration,
        full.selection,
        full.arena.votes,
    )
    assert again.colours == full.colours and list(again.variants) == list(full.variants)
    for kind, result in full.results.overview().items():
        found = again.results.overview()[kind]
        assert (found.records(), repr(found)) == (result.records(), repr(result))
        assert not hasattr(result, "plot") or found.plot().to_json() == result.plot().to_json()
    assert again.repair(2).before == HOSTILE  # the loop goes on from where it was
    assert {path.suffix for path in (tmp_path / "study").rglob("*.*")} <= {".json", ".safetensors", ".jinja"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"method": "quarot+awq+gptq", "online_rotations": True, "activations": "int8", "kv_cache": "int4"}),
        ("llama", {"method": "rtn", "grid": "nvfp4", "head_bits": 8, "overrides": {"mlp": {"grid": "mxfp4"}}}),
        ("llama", {"method": "quarot+hqq", "head_bits": 6, "embedding_bits": 8, "skip": "layers.1"}),
        ("gpt2", {"method": "smoothquant+float"}),
        ("gpt2", {"method": "rtn", "grid": "fp8"}),
    ],
)
def test_every_kind_of_variant_comes_back_exactly_with_a_model_that_has_no_files(family, settings, tmp_path):
    study = study_of(tiny_model(family, tie_word_embeddings=True, dtype=torch.bfloat16))
    variant, before = study.quantize(qw.Recipe(**settings), name="v"), logits(study.model)
    once = qw.Study.open(study.save(tmp_path / "study"))
    again = qw.Study.open(once.save(tmp_path / "study", overwrite=True))
    found = again.variants["v"]
    assert torch.equal(logits(found.model), logits(variant.model)) and torch.equal(logits(again.model), before)
    assert (found.recipe, found.kind, found.bytes) == (variant.recipe, variant.kind, variant.bytes)
    assert is_tied(found.model) == is_tied(variant.model) and again.summary.name == study.summary.name
    assert again.layer_errors()["v"] == study.layer_errors()["v"]


def test_loaded_checkpoints_come_back_with_their_own_config_and_tokenizer(tmp_path):
    study = qw.Study(save_tiny(tmp_path / "model", dtype=torch.bfloat16))
    study.add(qw.load(study.quantize(RTN).save(tmp_path / "w3").path))
    tiny_model("qwen2", num_hidden_layers=1).save_pretrained(tmp_path / "stranger")
    tiny_tokenizer(chat=False).save_pretrained(tmp_path / "stranger")
    study.add(qw.load(tmp_path / "stranger"))
    study.save(tmp_path / "study")
    for name in ("w3", "stranger"):
        shutil.rmtree(tmp_path / name)
    again = qw.Study.open(tmp_path / "study")
    for name, variant in study.variants.items():
        torch.testing.assert_close(logits(again.variants[name].model), logits(variant.model))
    assert [reply.mode for reply in again.chat("Hi", max_new_tokens=2).values()] == [*["chat"] * 3, "completion"]
    assert (tmp_path / "study" / "variant-1.safetensors").stat().st_size < 0.4 * study.variants["w3"].bytes


def test_the_original_may_move_but_not_change(tmp_path):
    study = qw.Study(save_tiny(tmp_path / "model"))
    study.quantize(RTN)
    study.save(tmp_path / "study")
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(qw.QWorkbenchError, match="is gone"):
        qw.Study.open(tmp_path / "study")
    assert qw.Study.open(tmp_path / "study", model=tmp_path / "moved").variants
    nudged = tiny_model()
    nudged.lm_head.weight.data[300, 41] *= -1
    for other, difference in [(nudged, "its weights"), (tiny_model(rms_norm_eps=0.1), "rms_norm_eps")]:
        with pytest.raises(qw.QWorkbenchError, match=f"differs in {difference}"):
            qw.Study.open(tmp_path / "study", model=other)


def test_a_study_of_a_language_model_without_its_vision_tower_opens(tmp_path):
    vision_model("qwen3_5").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    study = qw.Study(Source(str(tmp_path / "model"), text_only=True))
    variant = study.quantize(RTN)
    again = qw.Study.open(study.save(tmp_path / "study"))
    assert torch.equal(logits(again.variants[variant.name].model), logits(variant.model))


@pytest.mark.parametrize("edited", [False, True])
def test_a_chosen_dtype_comes_back_and_an_edited_original_is_copied(tmp_path, edited):
    study = qw.Study(save_tiny(tmp_path / "model", dtype=torch.bfloat16), dtype="float16")
    study.model.model.norm.weight.data *= 1 + edited
    folder = study.save(tmp_path / "study")
    mine = folder / ("original" if edited else "tokenizer") / "notes.txt"
    mine.write_text("mine")
    again = qw.Study.open(qw.Study.open(folder).save(folder, overwrite=True))
    assert torch.equal(logits(again.model), logits(study.model)) and mine.read_text() == "mine"


def test_a_save_replaces_only_a_study_and_only_when_it_is_whole(full, tmp_path, monkeypatch):
    folder, checkpoint = full.save(tmp_path / "study"), full.variants[HOSTILE].save(tmp_path / "w3").path
    (folder / "notes.txt").write_text("mine")
    for save, message in [
        (lambda: full.save(folder), "exists"),
        (lambda: full.save(checkpoint, overwrite=True), "not a study"),
        (lambda: full.variants[HOSTILE].save(folder, overwrite=True), "not a checkpoint"),
    ]:
        with pytest.raises(qw.QWorkbenchError, match=message):
            save()
    with monkeypatch.context() as patch, pytest.raises(qw.QWorkbenchError, match="No space"):
        patch.setattr(delta, "_packed", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
        full.save(folder, overwrite=True)
    assert qw.Study.open(folder).arena.votes
    assert (full.save(folder, overwrite=True) / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("study.json", '"version": 3', '"version": 4', "Upgrade qworkbench"),
        ("study.json", '"variants"', '"others"', "damaged: 'variants' is missing"),
        ("state-0.json", '"Selection"', '"os.system"', "'os.system' is missing or unknown"),
        ("state-0.json", '"Selection"', '"Selection@2"', "only a newer qworkbench"),
        (
            "variant-0.json",
            '"bits": 3, "group_size": 64, "symmetric": true, "grid"',
            '"bits": 8, "group_size": 64, "symmetric": true, "grid"',
            "not that of 8-bit codes",
        ),
        ("state-0.json", None, None, "damaged: .* is not valid JSON"),
        ("results-0.json", None, None, "damaged: .* is not valid JSON"),
        ("study.json", '"state": "state-0"', '"state": "../state-0"', "damaged: .* is not the name of a part"),
        ("variant-0.safetensors", None, None, "damaged"),
    ],
)
def test_a_damaged_or_newer_study_is_explained(full, tmp_path, file, old, new, message):
    path = full.save(tmp_path / "study") / file
    path.write_bytes(path.read_bytes()[:99] if old is None else path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Study.open(tmp_path / "study")


def test_a_study_of_version_1_opens_whole():
    study = qw.Study.open(ROOT / "tests" / "fixtures" / "v1-study", device="cpu")
    assert set(study.results.overview()) == set(MEASURES) - {"layer_detail", "scorecard", "tasks"} and [
        vote.choice for vote in study.arena.votes
    ] == ["b"]
    assert all(repr(result) and result.records() for result in study.results.overview().values())
    stored = study.results.latest("tokens")
    assert study.tokens(stored, stored.variant).kl == pytest.approx(stored.kl, abs=5e-4) and stored.kl.max() > 5e-3


def test_a_study_of_version_1_that_only_names_its_original_opens_whole():
    fixtures = ROOT / "tests" / "fixtures"
    study = qw.Study.open(fixtures / "v1-named-study", model=fixtures / "v1-study" / "original", device="cpu")
    stored = study.results.latest("perplexity")
    again = study.perplexity(text=[[*range(2, 14)]])
    assert list(stored) == ["original", "w8a8", "small"] and stored["w8a8"].kl > 0
    expected = [each.kl for each in stored.values()]
    assert [each.kl for each in again.values()] == pytest.approx(expected, rel=0.02, abs=1e-6)  # float32's own noise


def test_a_study_of_version_2_opens_whole():
    fixtures = ROOT / "tests" / "fixtures"
    study = qw.Study.open(fixtures / "v2-study", model=fixtures / "v1-study" / "original", device="cpu")
    assert [(each.measure, *each.variants, each.stopped) for each in study.results] == [
        ("perplexity", "original", "w3", "w2 (removed)", False),
        ("perplexity", "original", "w3", True),
        ("chat", "original", "w3", False),
        ("chat", "original", "w3", False),
    ]
    stopped, whole = study.results.tables("perplexity")
    assert (stopped.protocol.windows, stopped.protocol.planned, list(whole)) == (1, 3, ["original", "w3"])
    assert study.results[0].variants["w3"] == study.variants["w3"].id
    assert [turn["w3"].messages[-1]["content"] for turn in study.conversations[0]] == ["Hello", "Go on"]
    study.forget(*study.results)
    again = study.perplexity(text=[[*range(2, 50)]], seq_len=24)
    assert again["w3"].kl == pytest.approx(whole["w3"].kl, rel=0.02) and whole["w3"].kl > 0


def test_an_autosaved_study_of_version_3_opens_whole_and_finishes_its_job():
    fixtures = ROOT / "tests" / "fixtures"
    study = qw.Study.open(fixtures / "v3-study", model=fixtures / "v1-study" / "original", device="cpu")
    stored = study.results.latest("perplexity")["w3"].kl
    [[turn]] = study.conversations
    assert (turn["w3"].messages[-1]["content"], turn.sampling) == ("Hello", {"max_new_tokens": 3})
    study.forget(*study.results)
    assert study.perplexity(text=[[*range(2, 50)]], seq_len=24)["w3"].kl == pytest.approx(stored, rel=0.02)
    [job] = study.resume()
    assert (job.run().name, job.variant.recipe.method, job.calibration) == ("later", "gptq", study.calibration)


def test_the_report_stands_alone_and_escapes_what_users_wrote(full, tmp_path):
    page = full.report(tmp_path / "report.html").read_text(encoding="utf-8")
    body = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    assert re.findall(r"<h2>(.*?)</h2>", body) == [*(each.title for each in MEASURES.values()), "Recipes", "Versions"]
    assert page.count("plotly.js v") == 1 and not re.search(r"<[^>]* (src|href)=", body) and "<script src" not in page
    assert "<img" not in body and "<b>class" not in body and torch.__version__ in body and "&quot;bits&quot;: 3" in body
    with pytest.raises(qw.QWorkbenchError, match="overwrite=True"):
        full.report(tmp_path / "report.html")


def read(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **options))


def test_every_table_exports_and_measures_give_their_figures_unrounded(full, tmp_path):
    for kind, result in {**full.results.overview(), "study": full}.items():
        header, *rows = read(result.to_csv(tmp_path / f"{kind}.csv"))
        assert rows and {len(row) for row in rows} == {len(header)}
    header, _, row = read(tmp_path / "perplexity.csv", quoting=csv.QUOTE_NONNUMERIC)
    assert (row[0], row[header.index("kl")]) == (HOSTILE, full.results.latest("perplexity")[HOSTILE].kl)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    misread = ["=1+1", " +x", "-y", "@z", "\tq", "007", " 1-2", "1e5", "50%", "TRUE", "Mar 1", "2-sep", "'tis"]
    plain = ["w4", '雪, "so"\nthen', "market", "may", "4 bits", ""]
    rows = read(write_csv([[*misread, *plain, -1.5]], tmp_path / "out.csv", False), quoting=csv.QUOTE_NONNUMERIC)
    assert rows == [[*(f"'{text}" for text in misread), *plain, -1.5]]
