"""Both sites in real Chromium with no internet: two CPUs, a GPU, a long history, a partial run."""

import shutil
import threading
from dataclasses import replace

import pytest

from benchmarks import storage
from benchmarks.commands.serve import server
from benchmarks.harness import faster
from benchmarks.results import Row
from benchmarks.tests.made_up_results import record, renamed, timed
from benchmarks.tests.toy_repository import ToyRepository

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and shutil.which("npm")), reason="needs Chromium, npm"
)

COMMITS = 28
MARKUP = '<img src=x onerror="window.ran=1">\n\n```{include} conf.py\n```\n<script>ran=1</script>'


def save_history(toy):
    for day in range(1, COMMITS + 1):
        commit, cost = toy.commit(), 1.0 if day < COMMITS // 2 else 2.0
        wide = timed("wide-rows", 1) if day < COMMITS else Row("wide-rows", "cpu", "unselected")
        for machine, slowness in (("one", 1), ("two", 1.5)):
            rows = [timed("narrow", cost * slowness, targets=[faster(1.6)]), wide]
            storage.save(toy.results, record(rows, machine=machine, commit=commit, day=day))
        on_gpu = [replace(timed("narrow", cost / 1000), device="gpu")]
        gpu = {"machine": "mi300x", "gpu": "AMD Instinct MI300X", "target": "gfx942"}
        storage.save(toy.results, record(on_gpu, commit=commit, day=day, **gpu))
    row = timed(MARKUP, 1, detail=MARKUP)
    row = replace(row, measurement=replace(row.measurement, note=MARKUP, unit=MARKUP))
    marked_up = record([row], machine="markup", commit=commit, cpu=MARKUP)
    storage.save(toy.results, renamed(marked_up, "<i>/x", title=MARKUP, description=MARKUP))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    toy = ToyRepository(tmp_path_factory.mktemp("site"))
    toy.git("remote", "add", "origin", "git@example.invalid:team/toy.git")
    save_history(toy)
    built = toy.run("benchmarks.commands.site")
    assert built.returncode == 0, built.stderr
    if "could not be installed with npm" in built.stderr:
        pytest.skip("npm cannot fetch asv's scripts")
    with server(toy.folder / "docs" / "_build" / "html", port=0) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, address):
    """At the results. The test fails on an outside request, an error, or a record's script."""
    outside, errors = [], []

    def keep_on_loopback(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            outside.append(route.request.url)
            route.abort()

    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.route("**/*", keep_on_loopback)
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{address}results.html")
    yield page
    assert (outside, errors, page.evaluate("window.ran")) == ([], [], None)
    page.close()


def test_the_page_shows_each_rows_latest_figure_and_text_stays_text(page):
    assert page.get_by_role("cell", name="not yet measured").count() == 2
    narrow, wide = page.locator("#one tbody tr:visible").all()
    assert narrow.locator("td").all_inner_texts()[:-1] == [
        *("narrow", "2.00x", "2.00 s", "8.00 s", "4.00 s", "<b>JAX</b> | *x*"),
        *("0.250x", "1e-7", "1.6x peer: met"),
    ]
    commits = {row.get_by_role("link").last.get_attribute("href") for row in (narrow, wide)}
    assert [link[:-40] for link in commits] == ["https://example.invalid/team/toy/commit/"] * 2
    expect(page.locator("#two .miss")).to_have_text("1.6x peer: MISSED")
    expect(page.locator("#mi300x")).to_contain_text("2.00 ms")
    expect(page.locator("#markup > section > p").first).to_contain_text("<script>ran=1</script>")
    assert page.locator("#markup img, #markup script").count() == 0
    assert "Sphinx's configuration" not in page.content()


def test_a_rows_link_opens_its_own_graph_on_its_own_machine(page):
    series = page.locator("#two code").first.inner_text()
    page.locator("#two").get_by_role("link", name="narrow").click()
    expect(page.locator("#title")).to_have_text("toy.costs/narrow (CPU): Lanewise, lower is better")
    plotted = "$('#main-graph').data('plot')?.getData().map(s => s.data.map(point => point[1]))"
    page.wait_for_function(f"{plotted}?.[0]?.length")
    [costs] = page.evaluate(plotted)
    assert (len(costs), costs[0], costs[-1]) == (COMMITS, 1.5, 3.0)
    expect(page.locator("#graphdisplay-state-params .active").first).to_have_text(series)


def test_asvs_grid_list_and_regressions(page):
    page.get_by_role("link", name="the asv site").click()
    expect(page.locator(".benchmark-container")).to_have_count(8)
    expect(page.locator("#summarygrid-display canvas").first).to_be_visible()
    assert page.locator("#summarygrid-display img").count() == 0

    page.get_by_role("link", name="Benchmark list").click()
    page.locator("#summarylist-navigation").get_by_text("two.").click()
    name = "toy.costs/narrow (CPU): Lanewise over the fastest peer, lower is better"
    row = page.locator("#summarylist-body tr", has_text=name)
    expect(row).to_contain_text("0.750")
    assert row.locator("a[href^='https://example.invalid/team/toy/commit/']").count() == 1

    page.get_by_role("link", name="Regressions").click()
    expect(page.locator("#regressions-body")).to_contain_text("narrow")


def test_on_a_phone_text_is_legible_and_a_workloads_name_stays_in_view(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#one .chart span").first.bounding_box()["height"] >= 12
    table = page.locator("#one .scrolls:visible")
    assert table.evaluate("table => { table.scrollLeft = 1000; return table.scrollLeft }") > 0
    name = table.get_by_role("link", name="narrow")
    assert 0 < name.bounding_box()["x"] < 50
    name.click()
    graph = page.locator("#main-graph canvas").first
    expect(graph).to_be_visible()
    box = graph.bounding_box()
    assert 300 < box["width"] <= 390
    assert page.locator("#graphdisplay-navigation").bounding_box()["y"] > box["y"] + box["height"]
