"""A panel whose controls are the settings of one measure. It shows a result only under the settings that made it."""

from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets

from qworkbench.study import Study
from qworkbench.widgets.controls import inputs
from qworkbench.widgets.panel import StudyPanel


class MeasuringPanel(StudyPanel):
    """Its measure is the first of `_measures`. The controls move to any result that a cell or another panel makes."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._gave: dict[
            Hashable, Hashable
        ] = {}  # by the controls' settings, the protocol of the result that they gave
        self._running: Hashable = None

    # What a panel fills in

    def _settings(self) -> Hashable:
        """The values of the controls that decide the result."""
        raise NotImplementedError

    def _adopt(self, result: Any) -> None:
        """Set the controls to those of a result that was made elsewhere."""
        raise NotImplementedError

    def _protocol(self, result: Any) -> Hashable:
        return result.protocol

    @property
    def _event(self) -> str:
        """What the study announces when there is a new result."""
        return self._measures[0]

    def _newest(self) -> Any:
        return self._latest(self._measures[0])

    # What a panel uses

    @property
    def _shown(self) -> Any:
        """The study's result for the controls as they stand, or None."""
        wanted = self._gave.get(self._settings())
        return next(
            (each for each in self._study.results.tables(self._measures[0]) if self._protocol(each) == wanted), None
        )

    def _lock(self, *parts: widgets.Widget) -> None:
        """While it measures, the controls must not seem to say otherwise."""
        for control in inputs(*parts):
            control.disabled = self._busy

    def _lay_out(self, *body: widgets.Widget) -> None:
        super()._lay_out(*body)
        self._guarded(self._take_up)()

    def _run(self, *arguments: Any, **options: Any) -> None:
        self._running = self._settings()
        super()._run(*arguments, **options)

    def _hear(self, change: str) -> None:
        if change == self._event and (result := self._newest()):
            if self._is_own_change:
                self._gave[self._running] = self._protocol(result)
            elif not self._busy:
                self._take_up()

    def _take_up(self) -> None:
        if (result := self._newest()) and self._gave.get(self._settings()) != self._protocol(result):
            with self._quietly():
                self._adopt(result)
                self._gave[self._settings()] = self._protocol(result)
