"""Runs the examples of the README and the docs, each page top to bottom in a folder of its own.

A `python` block is run, and a page's blocks share their names. A block with `title="FILE"` is
written to that file. In a `console` block the `$ latentbench` lines are run; in a `bash` block
the `latentbench` commands need only parse. `<!-- not run: REASON -->` skips the next block.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from latentbench.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(text):
    """Each fenced block's language, title, first line and content."""
    previous = ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and not previous.startswith("<!-- not run:"):
            title = re.search(r'title="(.+?)"', token.info)
            yield token.info.partition(" ")[0], title and title[1], token.map[0] + 1, token.content
        previous = token.content.lstrip()


def commands(content, prompt=""):
    """The arguments of each `latentbench` command, wherever it stands in its line."""
    for line in content.replace("\\\n", " ").splitlines():
        if line.startswith(prompt) and "latentbench" in line:
            lexer = shlex.shlex(line.removeprefix(prompt), posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = []
            for word in [*lexer, ";"]:
                if word.strip(";&|<>"):
                    words += [] if not words and "=" in word else [word]
                    continue
                if words and Path(words[0]).name == "latentbench":
                    yield words[1:]
                words = []


def script(text, name):
    lines = []
    for language, title, line, content in blocks(text):
        if title:
            lines.append(f"__import__('pathlib').Path({title!r}).write_text({content!r}, 'utf-8')")
        elif language == "python":
            numbered = "\n" * line + content
            lines.append(f"exec(compile({numbered!r}, {name!r}, 'exec'))")
        elif language == "console":
            for arguments in commands(content, "$ "):
                command = [sys.executable, "-m", "latentbench", *arguments]
                lines.append(f"__import__('subprocess').run({command!r}, check=True)")
    return "\n".join(lines)


def run_page(text, name, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    command = [sys.executable, "-c", script(text, name)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for language, title, _, content in blocks(text):
        for arguments in commands(content) if language in ("bash", "sh") and not title else ():
            app.parse_args(arguments, exit_on_error=False)
    result = run_page(text, page.name, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_broken_example_is_caught_at_its_line(tmp_path):
    text = (
        '```python title="given.py"\nx = 1\n```\n\n```python\nfrom given import x\n```\n\n'
        "<!-- not run: a fragment -->\n```python\n...)\n```\n\n```python\nassert x == 2\n```\n"
    )
    assert '"page.md", line 15' in run_page(text, "page.md", tmp_path).stderr


def test_commands_are_found_among_others():
    line = "pip install latentbench && A=b .venv/bin/latentbench run --model 'a[b=1]' > log  # why"
    assert list(commands(line)) == [["run", "--model", "a[b=1]"]]
