"""The README and the pages under docs/: their examples run, their links hold, and none lags.

Each page has a scratch folder, which starts with the files that the README names. The page's
fenced blocks are then taken in order, by what follows the opening fence:

    python title="trial.py"   Written to that file, whatever the language.
    python run                Run as a script, which must exit with 0.
    console run               Each `$ ` line is run by bash and must exit with 0, or with N if it
                              ends in `# exits N`. Lines under it, if any, must match what it
                              printed (stdout, or stderr if it failed); `...` matches anything.
    python                    Only compiled; `await` may stand at the top.

Any other block is only shown. A command or script that starts a worker spends seconds importing
torch, so a plain `trialog run CONFIG` or `trialog resume DIR` has its training done beforehand on
the shared runtime, and then finds the trial complete. Prefer those two forms.
"""

import ast
import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import trialog
from support import CHECKOUT, TRIALOG, run

README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]

FENCE = re.compile(r"^```(\w*) *(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
COMMAND = re.compile(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    language: str
    mark: str
    text: str

    @property
    def file(self):
        named = re.fullmatch(r'title="(.+)"', self.mark)
        return named and named[1]

    def write(self, folder):
        (folder / self.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / self.file).write_text(self.text)


def blocks(page):
    return [Block(*parts) for parts in FENCE.findall(page.read_text())]


def prose(page):
    return FENCE.sub("", page.read_text())


def execute(command, folder, code=0):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == code, f"{command[-1]}\n{result.stdout}{result.stderr}"
    return result.stderr if code else result.stdout


def train_beforehand(words, folder, runtime):
    match words:
        case ["trialog", "run", path]:
            config = trialog.Config.load(folder / path)
            run(runtime, folder / "runs" / config.name, config)
        case ["trialog", "resume", path]:
            run(runtime, folder / path)


def run_transcript(text, folder, runtime):
    assert text.startswith("$ "), f"a transcript begins with a command:\n{text}"
    for line, shown in COMMAND.findall(text):
        exits = re.search(r"# exits (\d+)$", line)
        if not exits:
            train_beforehand(shlex.split(line, comments=True), folder, runtime)
        script = f'trialog() {{ {shlex.join(TRIALOG)} "$@"; }}\n{line}'
        printed = execute(["bash", "-c", script], folder, int(exits[1]) if exits else 0)
        leniency = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        matches = doctest.OutputChecker().check_output(shown, printed, leniency)
        assert matches or not shown.strip(), f"$ {line}\n{printed}"


@each_page
def test_the_examples_run(page, tmp_path, runtime, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in blocks(README):
        if block.file:
            block.write(tmp_path)
    for block in blocks(page):
        if block.language == "python":
            compile(block.text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block.file:
            block.write(tmp_path)
        elif (block.language, block.mark) == ("python", "run"):
            (tmp_path / "example.py").write_text(block.text)
            execute([sys.executable, "example.py"], tmp_path)
        elif (block.language, block.mark) == ("console", "run"):
            run_transcript(block.text, tmp_path, runtime)
        else:
            assert not block.mark, f"unknown mark on a fence: {block.language} {block.mark}"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    outside_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", outside_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
