"""The workbench, and its eight steps. Each step also works alone in a cell: `ChatPanel(study)`."""

from qworkbench.widgets.calibrate import CalibratePanel
from qworkbench.widgets.chat import ChatPanel
from qworkbench.widgets.errors import ErrorsPanel
from qworkbench.widgets.model import ModelPanel
from qworkbench.widgets.perplexity import PerplexityPanel
from qworkbench.widgets.quantize import QuantizePanel
from qworkbench.widgets.save import SavePanel
from qworkbench.widgets.speed import SpeedPanel
from qworkbench.widgets.workbench import Workbench

__all__ = [
    "CalibratePanel",
    "ChatPanel",
    "ErrorsPanel",
    "ModelPanel",
    "PerplexityPanel",
    "QuantizePanel",
    "SavePanel",
    "SpeedPanel",
    "Workbench",
]
