import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def run_examples(page):
    names = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())), names)
    return names


def test_the_examples_run():
    assert run_examples("docs/api.md")["chosen"].fits
    assert run_examples("docs/training.md")["weight"].grad.any()
    assert run_examples("docs/mismatch.md")["served"].ids.shape == (1, 21)
