"""The PDF has the whole book, and its contents and bookmarks point to the right pages."""

import re
import subprocess
import sys

import pytest
from pypdf import PdfReader

from scripts.pdf import PDF, article, pages_by_part

pytestmark = pytest.mark.site


def squeezed(text):
    return re.sub(r"\s", "", text).replace("ﬁ", "fi").replace("ﬂ", "fl")


def flattened(outline):
    for item in outline:
        yield from flattened(item) if isinstance(item, list) else [item]


def test_the_pdf_is_whole_and_its_numbers_are_right():
    subprocess.run([sys.executable, "-m", "scripts.pdf"], cwd=PDF.parents[1], check=True)
    pdf, parts = PdfReader(PDF), pages_by_part()
    texts = [squeezed(page.extract_text()) for page in pdf.pages]
    marks = [(mark.title, pdf.get_destination_page_number(mark)) for mark in flattened(pdf.outline)]
    contents = "".join(texts[1 : marks[1][1]])
    assert len(marks) > len(parts) + 16 * 7
    for title, index in marks:
        if title not in parts.values():
            assert squeezed(title) in texts[index]
        if re.match(r"\d+\.\d", title):
            assert f"{squeezed(title)}{index + 1}" in contents
    assert all(str(number) in text[-80:] for number, text in enumerate(texts, start=1))
    pictures = sum(len(article(name).select("img")) for name in parts)
    assert sum(len(page.images) for page in pdf.pages) == pictures
    assert sum(text.count("Astillfromaslider") for text in texts) >= 2
    assert not any("\\(" in text or "\\frac" in text for text in texts)
