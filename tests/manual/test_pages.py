"""The manual's links and lists."""

import re
from pathlib import Path

import pytest

from gpucast_data.kernels import KERNELS
from gpucast_models.workloads.registry import OPS
from tests.manual.pages import PAGES, ROOT, text_of


def test_the_demo_answers(cli):
    [line] = re.findall(r"/gpucast (predict .*)", text_of("Makefile"))
    assert cli(*line.split()).out.startswith("gemm on h100-sxm")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for target, _, anchor in (
        it.partition("#") for it in re.findall(r"\]\((?!http)([^)\s]+)\)", text_of(page))
    ):
        path = (ROOT / page).parent / (target or Path(page).name)
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        anchors = {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}
        broken += [f"{target}#{anchor}"] * (not path.exists() or anchor not in {"", *anchors})
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text_of("README.md")] == []


def test_every_field_is_documented():
    text = text_of("docs/queries.md")
    assert [name for op in KERNELS for name in (op, *OPS.fields(op)) if f"`{name}`" not in text] == []
