"""A measure that is defined only here works in the study, the command line, the form, the report and a saved study."""

import json

import pytest
import torch

import qworkbench as qw
from qworkbench.measures.common.measure import MEASURES, measure
from tests.support.helpers import python
from tests.widgets import driving

RTN = qw.Recipe(method="rtn", bits=2)


@torch.no_grad()
def entropy(study, *variants, text="The sky is blue because"):
    """How unsure each model is of the next token, in nats."""
    ids = torch.tensor([study.tokenizer(text).input_ids])
    found = {}
    for name, loaded in study.models(variants).items():
        logits = loaded.model(ids.to(loaded.model.device)).logits
        found[name] = {"entropy": torch.distributions.Categorical(logits=logits).entropy().mean()}
    return found


@pytest.fixture(autouse=True)
def registered():
    measure("Entropy of predictions", needs_variant=True)(entropy)
    yield
    MEASURES.remove("entropy")


def expected(study, name, **settings):
    return float(entropy(study, **settings)[name]["entropy"])


def test_its_plan_says_what_it_would_do_and_what_stops_it(study):
    conflicts = " ".join(map(str, study.plan_measure("entropy", txet="Hi").conflicts))
    assert "Did you mean 'text'" in conflicts and "no variant to measure" in conflicts
    study.quantize(RTN, name="w2")
    plan = study.plan_measure("entropy", "w2", text="Hi")
    assert (plan.variants, plan.settings, plan.conflicts) == (("w2",), {"text": "Hi"}, ()) and not study.results
    with pytest.raises(qw.QWorkbenchError, match="Did you mean 'entropy'"):
        study.measure("entropie")


def test_its_results_share_a_table_are_saved_and_are_in_the_report(study, tmp_path):
    for name in ("first", "second"):
        study.measure("entropy", study.quantize(RTN, name=name))
    study.measure("entropy", "first", text="Another text")
    again = qw.Study.open(study.save(tmp_path / "study"))
    other, both = again.results.tables("entropy")
    assert (list(other), list(both)) == (["original", "first"], ["original", "first", "second"])
    assert both["second"]["entropy"] == expected(study, "second") != other["first"]["entropy"]
    page = again.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h2>Entropy of predictions</h2>" in page and both.table().html() in page and other.table().html() in page
    MEASURES.remove("entropy")
    with pytest.raises(qw.QWorkbenchError, match="'entropy', which is not defined here"):
        qw.Study.open(tmp_path / "study")


def test_the_command_line_lists_plans_and_runs_it(run, tiny_folder):
    study = qw.Study(tiny_folder)
    study.quantize(RTN, name="w2").save("w2")
    assert "How unsure each model is" in run("list").out
    assert "no variant to measure" in run("measure", "entropy", tiny_folder, "--dry-run", status=2).out
    assert "has no value" in run("measure", "entropy", tiny_folder, "--set", "text", status=2).err
    rows = json.loads(run("measure", "entropy", tiny_folder, "w2", "--set", "text=Good day", "--json").out)["rows"]
    assert rows[1] == {"model": "w2", "entropy": pytest.approx(expected(study, "w2", text="Good day"))}


def test_the_form_offers_it(study):
    study.quantize(RTN, name="w2")
    workbench = qw.Workbench(study)
    for label in ("Diagnose", "More"):
        driving.click(workbench, label)
    assert driving.control(workbench, "Measure").options == (("Entropy of predictions", "entropy"),)
    driving.fill(workbench, {"text": "Good day"})
    driving.click(workbench, "Run")
    assert f"{expected(study, 'w2', text='Good day'):.4g}" in driving.words(workbench) and driving.figures(workbench)
    assert driving.python(workbench) == "study.measure('entropy', text='Good day')"
    workbench.close()


def test_the_measures_are_imported_without_plotly():
    python("-c", "import sys, qworkbench as qw; qw.Study; assert 'plotly' not in sys.modules")
