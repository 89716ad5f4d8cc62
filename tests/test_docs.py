"""The docs' Python blocks run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from optional import require

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def python_blocks(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", [name for name in PAGES if python_blocks(name)])
def test_python_blocks_run(name, tmp_path, monkeypatch):
    for extra in re.findall(r"lsops\.integrations\.(\w+)", "".join(python_blocks(name))):
        require(extra)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(python_blocks(name)):
        exec(compile(block, f"{name}, block {index + 1}", "exec"), namespace)
    assert "lsops" in "".join(python_blocks(name))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES.values()]
    assert [path for path in paths if f"({path}" not in readme] == ["README.md"]
