"""The workbench, its steps and its views. Each also works alone in a cell: `ChatPanel(study)`."""

from qworkbench.widgets.calibrate import CalibratePanel
from qworkbench.widgets.chat import ChatPanel
from qworkbench.widgets.diagnose import DiagnosePanel
from qworkbench.widgets.errors import ErrorsPanel
from qworkbench.widgets.goal import GoalPanel
from qworkbench.widgets.model import ModelPanel
from qworkbench.widgets.perplexity import PerplexityPanel
from qworkbench.widgets.quantize import QuantizePanel
from qworkbench.widgets.save import SavePanel
from qworkbench.widgets.scorecard import ScorecardPanel
from qworkbench.widgets.speed import SpeedPanel
from qworkbench.widgets.views.arena import ArenaPanel
from qworkbench.widgets.views.budget import BudgetPanel
from qworkbench.widgets.views.calibration import CalibrationCurvePanel
from qworkbench.widgets.views.gptq import GptqPanel
from qworkbench.widgets.views.measure import MeasurePanel
from qworkbench.widgets.views.microscope import MicroscopePanel
from qworkbench.widgets.views.playground import PlaygroundPanel
from qworkbench.widgets.views.sensitivity import SensitivityPanel
from qworkbench.widgets.views.tokens import TokensPanel
from qworkbench.widgets.workbench import Workbench

__all__ = [
    "ArenaPanel",
    "BudgetPanel",
    "CalibratePanel",
    "CalibrationCurvePanel",
    "ChatPanel",
    "DiagnosePanel",
    "ErrorsPanel",
    "GoalPanel",
    "GptqPanel",
    "MeasurePanel",
    "MicroscopePanel",
    "ModelPanel",
    "PerplexityPanel",
    "PlaygroundPanel",
    "QuantizePanel",
    "SavePanel",
    "ScorecardPanel",
    "SensitivityPanel",
    "SpeedPanel",
    "TokensPanel",
    "Workbench",
]
