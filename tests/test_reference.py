"""The reference lists every public name, and each has a chapter and an example that runs."""

import doctest
import inspect
import re
import sys

import matplotlib
import nbformat
import numpy as np
import pytest

import latentmc as lmc
from latentmc import plots
from latentmc.core.optional_members import BoundaryModel
from latentmc.sampling import proposals
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "chapters/library.md",
    *sorted(ROOT.glob("chapters/reference/*.md")),
]
PUBLIC_OBJECTS = [
    *(getattr(lmc, name) for name in lmc.__all__ if name != "datasets"),
    *(
        value
        for name, value in vars(lmc.datasets).items()
        if getattr(value, "__module__", "") == lmc.datasets.__name__ and not name.startswith("_")
    ),
    *(plots.plot_trace, plots.plot_effects, plots.plot_residuals),
    *(plots.use_style, plots.slider, BoundaryModel),
    *(proposals.Normal, proposals.MultivariateNormal, proposals.Categorical),
]


@pytest.mark.parametrize("public_object", PUBLIC_OBJECTS, ids=lambda value: value.__name__)
def test_docstring_has_a_chapter_a_result_and_a_correct_example(public_object):
    docstring, name = inspect.getdoc(public_object), public_object.__name__
    assert re.search(r"Chapters?\s+\d", docstring) and "\nExample:\n" in docstring
    assert inspect.isclass(public_object) or "\nReturns:\n" in docstring
    namespace = {"np": np, "lmc": lmc, "herds": lmc.datasets.cbpp().model(), name: public_object}
    namespace["two_loci"] = lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]])
    examples = doctest.DocTestFinder().find(public_object, name, globs=namespace)
    with matplotlib.rc_context():  # use_style changes global settings
        results = [doctest.DocTestRunner().run(example) for example in examples]
    assert results[0].attempted and not any(result.failed for result in results)


def test_reference_has_an_entry_for_every_public_name():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    assert set(lmc.__all__) <= set(re.findall(r"\.\. auto\w+:: latentmc\.(\w+)", text))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_examples_on_the_page_run(page, capsys):
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(example, {})
    assert re.search("converged|boundary", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("chapter", "label"),
    [
        ("02", "em-box"),
        ("05", "gibbs-box"),
        ("09", "mcem"),
        ("10", "ascent-mcem"),
        ("10", "certify"),
        ("11", "saem"),
        ("11", "saem-automatic"),
    ],
)
def test_included_function_has_the_steps_of_its_box(chapter, label):
    (path,) = ROOT.glob(f"chapters/{chapter}-*.ipynb")
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    box, _, rest = text.partition(f":label: {label}\n")[2].partition("\n:::")
    module, name = re.search(
        r"literalinclude\} \.\./lib/(\S+)\.py\n:pyobject: (\S+)", rest
    ).groups()
    function = eval(name, vars(sys.modules[module.replace("/", ".")]))
    assert re.findall(r"# (\d)\. ", inspect.getsource(function)) == re.findall(r"(?m)^(\d)\. ", box)
