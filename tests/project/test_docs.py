"""The manual holds together, and keeps up with the command line and the library."""

import argparse
import importlib
import re
import subprocess
import sys
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import execbroker
from execbroker.cli.main import COMMANDS
from support import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *DOCS]
MARKDOWN = MarkdownIt("commonmark").enable("table")


def links(text):
    inline = (child for token in MARKDOWN.parse(text) for child in token.children or ())
    return [urlsplit(token.attrs["href"]) for token in inline if token.type == "link_open"]


@cache
def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, found = MARKDOWN.parse(page.read_text()), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    repeats = [found[:index].count(name) for index, name in enumerate(found)]
    return {f"{name}-{n}" if n else name for name, n in zip(found, repeats, strict=True)}


def long_flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from long_flags(child)
        elif action.help != argparse.SUPPRESS:
            yield from (flag for flag in action.option_strings if flag.startswith("--"))


def examples(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in links(page.read_text()):
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (
            not target.exists() or (link.fragment and link.fragment not in anchors(target))
        ):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_lists_every_page_once():
    table = README.read_text().partition("\n## Documentation\n")[2]
    assert sorted(ROOT / link.path for link in links(table)) == DOCS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_on_a_page_of_its_command(command):
    index = ROOT / "docs/reference/cli.md"
    rows = re.findall(rf"^\| \[`{command}[` ].*?\)", index.read_text(), re.M)
    pages = {
        (index.parent / (link.path or index.name)).resolve() for row in rows for link in links(row)
    }
    assert pages, "the table of commands lacks it"
    if command in ("agent", "serve", "mcp"):  # they take the options of `run`
        pages.add(index)
    parser = argparse.ArgumentParser()
    importlib.import_module(f"execbroker.cli.{command.replace('-', '_')}").add_arguments(parser)
    documented = {flag for page in pages for flag in re.findall(r"--[\w-]+", page.read_text())}
    assert set(long_flags(parser)) - documented <= {"--help"}


def test_every_exported_class_and_function_is_documented():
    words = {word for page in DOCS for word in re.findall(r"\w+", page.read_text())}
    assert set(execbroker.__all__) - words <= {"__version__"}


def test_the_manuals_settings_load():
    pages = [page for page in DOCS if page.name != "agent-profiles.md"]
    found = [example for page in pages for example in examples("toml", page)]
    ours = [example for example in found if "mcp_servers" not in example]  # a client's own file
    assert ours
    for example in ours:
        execbroker.Settings.parse(example)


@pytest.mark.heavy
def test_the_librarys_examples_run_under_plain_asyncio(scratch):
    """Not through anyio's runner, which tells callbacks what `asyncio.run` does not."""
    runner = (
        "import ast, asyncio, sys\n"
        "code = compile(sys.argv[1], 'library.md', 'exec', ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)\n"
        "asyncio.run(eval(code, {}))\n"
    )
    # One example needs the patched shell, and test_session.py runs that.
    wanted = examples("python", ROOT / "docs/reference/library.md")[1:]
    source = "\n".join(example for example in wanted if "find_bash" not in example)
    (workspace := scratch / "workspace").mkdir()
    subprocess.run([sys.executable, "-c", runner, source], cwd=workspace, check=True)


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:/|\.py|\.c))`", page))
    assert "runtime/request.py" in named
    folders = (ROOT, ROOT / "broker/execbroker")
    assert [name for name in named if not any((up / name).exists() for up in folders)] == []
