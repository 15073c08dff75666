"""Run the examples of the manual and the READMEs, each page in one process and an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    [*ROOT.glob("README.md"), *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
)


def as_script(page):
    """The page's examples as one program, in which every line keeps its number."""
    lines = page.splitlines()
    script = [""] * len(lines)
    for token in MarkdownIt().parse(page):
        if token.type != "fence":
            continue
        fence = token.map[0]
        marker = next((line.strip() for line in reversed(lines[:fence]) if line.strip()), "")
        language = token.info.strip()
        if language == "python" and re.fullmatch(r"<!-- not run: \S.* -->", marker):
            script[fence] = f"compile({token.content!r}, 'an example that is not run', 'exec')"
        elif language == "python":
            code = token.content.splitlines()
            script[fence + 1 : fence + 1 + len(code)] = code
        elif marker == "<!-- run -->":
            shell = ["bash", "-euo", "pipefail", "-c", token.content]
            script[fence] = f"__import__('subprocess').run({shell!r}, check=True)"
    return "\n".join(script)


def run_page(page, folder):
    script = folder / "examples.py"
    script.write_text(as_script(page))
    # The examples keep caches and stores where a user's would be.
    private = ("MIOPEN_", "XDG_", "LANEWISE_", "PYTEST_XDIST_", "TRITON_INTERPRET")
    env = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    env |= {"HOME": str(folder), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    env["ORT_DISABLE_TELEMETRY"] = "1"
    return subprocess.run(
        [sys.executable, script], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if as_script(page.read_text()).strip()],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_run(page, tmp_path):
    result = run_page(page.read_text(), tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_blocks_share_names_and_a_failure_gives_the_pages_line(tmp_path):
    page = "```python\nx = 0\n```\n\n- A list:\n\n  ```python\n  1 / x\n  ```\n"
    result = run_page(page, tmp_path)
    assert 'examples.py", line 8' in result.stderr
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("page", "passes"),
    [
        ("<!-- not run: needs a GPU -->\n```python\n1 / 0\n```", True),
        ("<!-- not run: needs a GPU -->\n```python\n1 /\n```", False),
        ("<!-- not run: -->\n```python\n1 / 0\n```", False),
        ("```sh\nfalse\n```", True),
        ("<!-- run -->\n```sh\nfalse\ntrue\n```", False),
        ("<!-- run -->\n```sh\ntouch made\n```\n```python\nopen('made')\n```", True),
    ],
)
def test_markers_choose_what_runs(page, passes, tmp_path):
    assert (run_page(page, tmp_path).returncode == 0) == passes


def test_every_session_that_is_mentioned_exists():
    sessions = re.findall(r"@nox\.session\ndef (\w+)", (ROOT / "noxfile.py").read_text())
    for path in [*PAGES, *ROOT.glob(".github/workflows/*"), ROOT / "ci/benchmarks.sbatch"]:
        assert set(re.findall(r"nox .*?-s (\w+)", path.read_text())) <= set(sessions), path
