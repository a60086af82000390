"""The fold of the Quantize step that reads a LightCompress config into the form."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import ipywidgets as widgets

from qworkbench.compat.lightcompress.config import read_recipe_alone
from qworkbench.core.errors import QWorkbenchError, SettingError
from qworkbench.core.files import CONFIG_BYTES
from qworkbench.data.calibration import DEFAULT_SAMPLES
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, button, field, fold, on_enter, row, show, styled
from qworkbench.widgets.upload import Upload


class ConfigOpener(widgets.Box):
    def __init__(self, study: Study, on_recipe: Callable[[Recipe], None], guarded: Callable[[Action], Action]) -> None:
        self._study, self._on_recipe = study, on_recipe
        self._path = field(widgets.Text, "Config file", "A path where the kernel runs", placeholder="awq_w_only.yml")
        self._upload = Upload(
            description="Upload", tooltip="From this computer", accept=".yml,.yaml", limit=CONFIG_BYTES
        )
        self._outcome = widgets.HTML()
        show(self._outcome, False)
        by_path, by_upload = guarded(lambda: self._open(self._typed)), guarded(self._open_upload)
        on_enter(self._path, by_path)
        self._upload.observe(lambda _: by_upload(), ["value", "status"])
        controls = row(styled(self._path, "grow"), button("Open", "Fill the form from it", by_path), self._upload)
        self._path.observe(lambda _: self.forget(), "value")
        super().__init__([fold("Start from a LightCompress config", controls, self._outcome)])
        styled(self, "column")

    def forget(self) -> None:
        """What was said of a file is no longer so once the form or the path has changed."""
        show(self._outcome, False)

    def _typed(self) -> Path:
        if not self._path.value.strip():
            raise SettingError("No file is given yet.", "Type its path, or upload it.")
        return Path(self._path.value.strip())

    def _open_upload(self) -> None:
        if self._upload.status:
            self._outcome.value = markup.notices([self._upload.status], "plain")
            show(self._outcome, True)
        for upload in self._upload.value:
            with TemporaryDirectory() as folder:
                path = Path(folder) / (Path(upload["name"]).name or "config.yml")
                path.write_bytes(upload["content"])
                self._open(path.absolute)

    def _open(self, find: Callable[[], Path]) -> None:
        """A file that is refused leaves the form as it was."""
        try:
            path = find()
            batches = self._study.calibration_batches or DEFAULT_SAMPLES
            recipe, notices = read_recipe_alone(path, self._study.structure, batches)
        except QWorkbenchError as error:
            self._outcome.value = markup.error(error)
        else:
            self._on_recipe(recipe)
            done = markup.notices([f"The form now holds the recipe of {path.name}."], "good")
            self._outcome.value = done + markup.notices(notices, "plain")
        show(self._outcome, True)
