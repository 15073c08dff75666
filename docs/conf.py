"""Sphinx's configuration. Nothing here may make the site fetch from another host."""

import json
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import RESULTS, storage
from benchmarks.report import headline, latest, page

project = "Lanewise"
html_title = project
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
smartquotes = False  # They would turn an option's two hyphens into a dash.
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["results.css"]
html_copy_source = False
html_show_copyright = False

_RESULTS_MARKER = "<!-- generated results -->"


def _insert_results(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "results":
        records = latest.records_to_show(Path(app.config.benchmark_results))
        asv = app.outdir / "asv" / "index.json"
        graphed = json.loads(asv.read_bytes())["revision_to_hash"].values() if asv.exists() else ()
        generated = page.render(records, asv.exists(), set(graphed), app.config.commit_url)
        source[0] = source[0].replace(_RESULTS_MARKER, generated)
    elif name == "index" and headline.START in source[0]:
        chart = headline.CHART.removeprefix("docs/")
        source[0] = headline.with_headline(source[0], storage.read(storage.REFERENCE), chart)


def setup(app: Sphinx) -> None:
    app.add_config_value("benchmark_results", str(RESULTS), "env")
    app.add_config_value("commit_url", "", "env")
    app.connect("source-read", _insert_results)
