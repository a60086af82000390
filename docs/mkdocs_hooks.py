"""What mkdocs needs to build this manual: the lessons beside its pages, and our docstrings as Markdown."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"


def on_files(files, config):
    for path in NOTEBOOKS.glob("*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../notebooks/", "](notebooks/")


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Lines such as `bits: 2 to 8` become a list."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^(\w+(?:, \w+)*): ", r"\n- **\1**: ", obj.docstring.value, flags=re.M)

    def on_attribute_instance(self, *, attr, node, agent, **_):
        """A comment after a class's attribute stands for its docstring."""
        comment = agent.code.splitlines()[node.end_lineno - 1].partition("  # ")[2]
        if comment and attr.parent.is_class and not attr.docstring:
            attr.docstring = griffe.Docstring(comment, parent=attr)

    def on_package(self, *, pkg, **_):
        """`Study` takes its measures by assignment, which hides their signatures and docstrings from griffe."""
        study = pkg["study.Study"]
        for name, member in list(study.attributes.items()):
            if not member.inherited and (path := re.search(r"\w+\.\w+", str(member.value))):
                home = "measures" if path[0].partition(".")[0] in pkg["measures"].members else "study"
                function = pkg[f"{home}.{path[0]}"]
                if str(member.value).startswith("property"):
                    member.docstring, member.value, member.labels = function.docstring, None, {"property"}
                else:
                    parameters = griffe.Parameters(*list(function.parameters)[1:])
                    method = griffe.Function(name, parameters=parameters, docstring=function.docstring)
                    method.lineno, method.endlineno = member.lineno, member.endlineno
                    study.set_member(name, method)
