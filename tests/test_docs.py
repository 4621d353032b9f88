"""The manual's links lead somewhere, and its reference is complete."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from ganforge.cli import app
from ganforge.config.data import DataSettings
from ganforge.config.recipe import built_in
from ganforge.config.settings import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(heading):
    """Each name in the first column of a section of the reference, with its whole row."""
    section = prose(ROOT / "docs/reference.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for row in re.finditer(r"^\| (`.+?) \|.*", section, re.MULTILINE):
        yield from ((name, row[0]) for name in re.findall(r"`([\w-]+)[^`]*`", row[1]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_the_readme_leads_to_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in (ROOT / "docs").glob("*.md")} <= listed


def test_each_setting_is_in_the_reference_once():
    settings = {field.name for kind in (Config, DataSettings) for field in fields(kind)}
    assert sorted(name for name, _ in rows("Settings")) == sorted(settings)


def test_each_recipe_is_in_the_reference_once():
    assert sorted(name for name, _ in rows("Recipes")) == sorted(built_in())


def test_each_command_is_in_the_reference_with_its_options():
    shown = {name: set(re.findall(r"`(--[\w-]+)", row)) for name, row in rows("Commands")}
    assert shown == {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }
