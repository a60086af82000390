from qworkbench import widgets as panels
from tests.widgets.driving import click, fill, python, words


def test_the_papers_protocol_is_a_choice_and_the_result_says_which_was_used(study, opened):
    panel = opened(panels.PerplexityPanel, study)
    fill(panel, {"Quick windows": 1})
    click(panel, "Quick run")
    assert "BOS first in each window" in words(panel) and "protocol" not in python(panel)
    fill(panel, {"Protocol": "papers"})
    click(panel, "Quick run")
    assert "no BOS added" in words(panel) and "protocol='papers'" in python(panel)
