"""A seeded random walk over the widgets. After each action, what is on show is held against the controls."""

import ast
import builtins
import json
import random
import re
from collections import Counter
from contextlib import nullcontext
from itertools import count

import ipywidgets as widgets
import nbformat
import pytest
from nbclient import NotebookClient

import qworkbench as qw
from qworkbench.core.errors import QWorkbenchError
from qworkbench.data.calibration import make_calibration
from qworkbench.data.evaluation import make_evaluation
from qworkbench.models.fingerprint import checksum
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import values_of
from qworkbench.widgets.scorecard_table import ScorecardTable
from qworkbench.widgets.views.token_text import TokenText
from tests.widgets.driving import click, control, figures, script, settle, showing, views, words, worker_held

ACTIONS = 300
TEXTS = ["The quick brown fox jumps over the lazy dog. " * 30, "1 + 2 = 3, and 3 + 4 = 7. " * 40]
TYPED = {
    "Your text": [*TEXTS, ""],
    "Text": ["A class is a type.", "Rivers run to the sea.", ""],
    "Your prompts": ["Name a river.", ""],
    "Size": ["", "", "330kB", "1kB"],
    "How much?": ["340kB", "1kB", "lots", "3MB"],
    "Stack with": ["", "clip", "nonsense"],
    "Leave in float": ["", "down_proj", "a..b"],
    "Tokens in-out": ["4-2", "8-3", "x"],
    "Message": ["Hello", "Go on"],
    "Samples": [2, 4],
    "Quick windows": [1, 2],
    "Longest reply": [2, 3],
    "Timed runs": [1],
    "Row": [0, 5],
}
# These need a network, take long, or would put another study in this one's place.
AVOIDED = {"C4", "pileval", "WikiText-2", "Thorough", "autoround", "omniquant", "Full test set", "Model", "Back"}
SMALL = {"Longest reply": 2, "Tokens in-out": "4-2", "Depth": "Brief"}


class Walk:
    def __init__(self, workbench, seed):
        self.workbench, self.study, self.random = workbench, workbench.study, random.Random(seed)
        self.names, self.ever, self.visited = (f"named{n}" for n in count()), set(), set()
        self.checked = Counter()

    def value(self, label):
        return control(self.workbench, label).value

    def act(self):
        shown = [each for each in showing(self.workbench) if not getattr(each, "disabled", False)]
        for each in shown:  # the first time that it is seen
            if (label := getattr(each, "description", "")) in SMALL and each not in self.visited:
                self.visited.add(each)
                each.value = SMALL[label]
        buttons = [each for each in shown if isinstance(each, widgets.Button) and each.description not in AVOIDED]
        tabs = [each for each in buttons if "qw-step" in each._dom_classes]
        chips = [
            child for each in shown if "qw-views" in each._dom_classes for child in each.children if child in buttons
        ]
        main = [each for each in buttons if {"qw-main", "qw-danger"} & {*each._dom_classes}]
        fields = [each for each in shown if "qw-field" in each._dom_classes]
        kinds = [
            (3 - 2 * bool(chips), self.press, [*tabs, *[control(self.workbench, "Diagnose")] * 3]),
            (4, self.press, chips),
            (5, self.press, main),
            (2, self.press, [each for each in buttons if each not in (*tabs, *chips)]),
            (4, self.change, fields[:6]),
            (1, self.change, fields),
            (3, self.point, [each for each in shown if isinstance(each, TokenText | ScorecardTable)]),
            (1, self.point, views(self.workbench)),
            (1, lambda run: run(), [self.rename, self.remove, self.quantize, self.calibrate]),
        ]
        weights, possible = zip(*((weight, rest) for weight, *rest in kinds if rest[1]), strict=True)
        [(action, targets)] = self.random.choices(possible, weights)
        action(target := self.random.choice(targets))
        settle()
        self.ever |= {*self.study.variants}
        return getattr(target, "description", "") or target

    def press(self, button):
        """Now and then twice, or followed by Stop, while the work still waits. ipywidgets would swallow an error."""
        hasty = self.random.random() < 0.2
        with worker_held() if hasty else nullcontext():
            stops = [button]
            for _ in range(1 + hasty):
                for handler in (pressed := self.random.choice(stops))._click_handlers.callbacks:
                    handler(pressed)
                stops += [each for each in showing(self.workbench) if getattr(each, "description", "") == "Stop"]

    def change(self, field):
        if field.description == "Rename":
            field.value = next(self.names)
        elif hasattr(field, "options"):
            field.index = self.random.choice(
                [i for i, each in enumerate(values_of(field)) if each not in AVOIDED] or [None]
            )
        elif isinstance(field, widgets.Checkbox):
            field.value = not field.value
        elif isinstance(field, widgets.IntSlider | widgets.FloatSlider):
            field.value = field.min + field.step * self.random.randint(0, round((field.max - field.min) / field.step))
        elif field.description in TYPED:
            field.value = self.random.choice(TYPED[field.description])

    def point(self, picture):
        if isinstance(picture, TokenText):
            places = [*map(int, re.findall(r'data-token="(\d+)"', picture.html))]
        elif isinstance(picture, ScorecardTable):
            places = re.findall(r'data-cell="([^"]+)"', picture.html)
        else:
            maps = [each for each in json.loads(picture.spec)["data"] if each["type"] == "heatmap"]
            places = [cell for each in maps for line in each.get("customdata", ()) for cell in line]
        if places:
            picture._handle_custom_msg({"clicked": self.random.choice(places)}, [])

    # What a cell may do meanwhile

    def rename(self):
        self.study.rename(self.random.choice([*self.study.variants]), next(self.names))

    def remove(self):
        self.quantize()
        self.study.remove(self.random.choice([*self.study.variants][:-1]))

    def quantize(self):
        self.study.quantize(qw.Recipe(method="gptq", bits=self.random.randint(2, 5)), name=next(self.names))

    def calibrate(self):
        self.study.calibrate(self.random.choice(["builtin", *([text] for text in TEXTS)]), samples=4, seq_len=32)

    # What has to hold

    def check(self):
        page, study = [*showing(self.workbench)], self.study
        said = words(self.workbench) + json.dumps(figures(self.workbench))
        said += "".join(each.html for each in page if isinstance(each, ScorecardTable | TokenText))
        for name in self.ever - {*study.variants}:
            assert not re.search(rf"(?<![\w+.-]){re.escape(name)}(?![\w+-]| \(removed)", said) or self.is_promised(name)
        assert not any("qw-faded" in each._dom_classes for each in page) and "waiting for other" not in said
        assert unknown_names(script(self.workbench)) == set()
        for result in (each.result for each in page if isinstance(each, Board) and each.result):
            if check := getattr(self, f"check_{type(result).__name__}", None):
                assert any(result is each for name in study.results.overview() for each in study.results.tables(name))
                check(result)
                self.checked[type(result).__name__] += 1
        if "Methods learn from" in said and (text := self.text("mixture")):
            settings = self.value("Samples"), self.value("Sample length")
            assert make_calibration(text, study.original, 1, *settings).hash == study.calibration.hash
            self.checked["Calibration"] += 1
        for damage in (each._drawn for each in page if isinstance(each, TokenText) and "Trace a token" in said):
            assert damage.variant == self.value("Variant") and "".join(damage.pieces).endswith(self.value("Text"))
            self.checked["TokenDamage"] += 1

    def is_promised(self, name):
        """The Goal step's script names the variant that it would make, and a paused run's plot that which it will."""
        return f"name={name!r}" in script(self.workbench) or "Paused after" in words(self.workbench)

    def text(self, usual):
        choice = self.value("Text")
        named = {"Built-in text": "builtin", "Mixture": usual, "Default text": usual}
        return [self.value("Your text")] if choice == "Paste text" else named.get(choice, "")

    def check_Scores(self, scores):
        length, parts = self.value("Window"), self.value("Stride")
        stride, protocol = None if parts == 1 else length // parts, self.value("Protocol")
        expected = make_evaluation(self.text(None), self.study.original, length, stride, 1, protocol)
        assert scores.protocol.cut == expected.protocol.cut

    def check_Scorecard(self, card):
        assert card.method.startswith(self.value("Depth"))
        assert ("text" in card.kinds, "prompts" in card.kinds) == (
            self.value("Your own text") != "None",
            self.value("Own prompts"),
        )

    def check_Speeds(self, speeds):
        assert {timing.workload.pair for each in speeds.values() for timing in each} == {self.value("Tokens in-out")}

    def check_Microscope(self, layer):
        assert (layer.layer, layer.scheme.bits) == (self.value("Layer"), self.value("Bits"))
        assert self.value("Method") in layer.trials

    def check_GptqStep(self, step):
        assert (step.layer, step.scheme.bits, step.done) == tuple(map(self.value, ("Layer", "Bits", "Columns rounded")))

    def check_GroupRounding(self, group):
        assert (group.layer, group.row, group.scheme.grid) == tuple(map(self.value, ("Layer", "Row", "Levels")))
        assert group.clip == pytest.approx(self.value("Clip"))

    def check_CalibrationCurve(self, curve):
        assert (curve.layer, curve.scheme.bits) == (self.value("Layer"), self.value("Bits"))
        assert len(curve.curves) == 1 + self.value("Compare another")

    def check_Sensitivity(self, found):
        assert found.variant == self.value("Variant")

    def check_Allocation(self, allocation):
        assert allocation.target_bits == pytest.approx(self.value("Bits per weight"))
        assert bool(allocation.pinned) == ("Pinned:" in words(self.workbench))

    def check_Blame(self, blame):
        assert (blame.variant, blame.token) == (self.value("Variant"), self.study.selection.token)
        assert "".join(blame.damage.pieces).endswith(self.value("Text"))

    def check_Repair(self, repair):
        assert repair.before == self.value("Variant")


def unknown_names(source):
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    given = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - given - {"qw", *dir(builtins)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_a_walk_raises_nothing_shows_nothing_stale_and_exports_its_variants(
    seed, tiny_folder, opened, monkeypatch, tmp_path, capfd
):
    monkeypatch.chdir(tmp_path)
    errors, show_error = [], markup.error
    monkeypatch.setattr(markup, "error", lambda error: errors.append(error) or show_error(error))
    study = qw.Study(tiny_folder)
    study.arena._box.random.seed(seed)
    study.calibrate("builtin", samples=4, seq_len=32)
    study.quantize(qw.Recipe(method="rtn"), name="initial")
    walk, path = Walk(workbench := opened(qw.Workbench, study), seed), []
    for _ in range(ACTIONS):
        try:
            path.append(walk.act())
            if surprises := [each for each in errors if not isinstance(each, QWorkbenchError)]:
                raise surprises[0]
            walk.check()
        except Exception as error:
            error.add_note(f"After {len(path)} actions, the last of them {path[-12:]}")
            raise
    assert "Traceback" not in capfd.readouterr().err
    assert len(walk.checked) >= 8 and walk.checked.total() > ACTIONS / 4, walk.checked

    click(workbench, "Save")
    click(workbench, "Export notebook")
    notebook = nbformat.read(control(workbench, "Download the notebook").path, as_version=4)
    nbformat.validate(notebook)
    sums = "from qworkbench.models.fingerprint import checksum\n"
    sums += "print({n: checksum(v.model) for n, v in study.variants.items()})"
    notebook.cells.append(nbformat.v4.new_code_cell(sums))
    NotebookClient(notebook, timeout=600).execute()
    assert len(study.variants) > 2
    assert ast.literal_eval(notebook.cells[-1].outputs[0].text) == {
        n: checksum(v.model) for n, v in study.variants.items()
    }
