"""Files in the Calibrate and Perplexity panels."""

import pytest

from qworkbench import widgets as panels
from tests.data.test_readers import as_parquet, as_table
from tests.widgets.driving import click, fill, python, upload, words

ROWS = [{"title": "Not these words", "review": f"Review number {number} says little."} for number in range(40)]


@pytest.mark.parametrize(
    ("kind", "go"), [(panels.CalibratePanel, "Use this text"), (panels.PerplexityPanel, "Quick run")]
)
def test_a_table_is_uploaded_and_its_column_named(study, opened, kind, go):
    panel = opened(kind, study)
    fill(panel, {"Text": "Upload a file"})
    upload(panel, "Choose a file", "mine.parquet", as_parquet(ROWS))
    click(panel, go)
    assert "has the columns title, review" in words(panel)
    fill(panel, {"Column": "review"})
    click(panel, go)
    assert "mine.parquet (review)" in words(panel) and "/mine.parquet#review'" in python(panel)


def test_a_path_with_a_column_is_the_python_that_is_shown(study, opened, tmp_path):
    (tmp_path / "mine.csv").write_text(as_table([ROWS[0], *(row.values() for row in ROWS)], ";"))
    panel = opened(panels.CalibratePanel, study)
    fill(panel, {"Text": "A file, by path"})
    fill(panel, {"Path": str(tmp_path / "mine.csv"), "Column": "Review"})
    click(panel, "Use this text")
    assert "Review number" in words(panel) and "mine.csv#Review'" in python(panel)


def test_a_file_that_is_too_large_or_incomplete_is_never_used(study, opened):
    panel, before = opened(panels.CalibratePanel, study), study.calibration
    fill(panel, {"Text": "Upload a file"})
    upload(panel, "Choose a file", "earlier.txt", b"Some words")
    for data, size, message in [(b"", 10**9, "has 1.0 GB, and the limit is 100 MB"), (b"Some", 8, "on its way: 50%")]:
        upload(panel, "Choose a file", "mine.txt", data, size)
        click(panel, "Use this text")
        assert message in words(panel) and study.calibration is before
