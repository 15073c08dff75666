"""Both sites, with several commits and two machines on them, in real Chromium with no internet."""

import shutil
import threading

import pytest

from benchmarks import storage
from benchmarks.commands.serve import server
from benchmarks.harness import faster
from benchmarks.tests.made_up_results import record, timed
from benchmarks.tests.toy_repository import ToyRepository

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@pytest.fixture
def address(tmp_path):
    toy = ToyRepository(tmp_path)
    for day, cost in enumerate((4.0, 3.0, 2.0), 1):
        commit = toy.commit()
        for machine, slowness in (("one", 1), ("two", 1.5)):
            rows = [timed("narrow", cost * slowness, targets=[faster(1.6)])]
            storage.save(toy.results, record(rows, machine=machine, commit=commit, day=day))
    built = toy.run("benchmarks.commands.site")
    assert built.returncode == 0, built.stderr
    with server(tmp_path / "docs" / "_build" / "html", port=0) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_both_sites_work_with_no_outside_request(address):
    outside, errors = [], []

    def keep_on_loopback(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            outside.append(route.request.url)
            route.abort()

    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.route("**/*", keep_on_loopback)
        page.on("pageerror", errors.append)

        page.goto(f"{address}results.html")
        assert page.locator(".chart svg:visible").count() == 2
        assert page.get_by_role("cell", name="not yet measured").count() == 3
        cells = page.locator("#one tr:visible", has_text="narrow").locator("td").all_inner_texts()
        assert [cell.strip() for cell in cells] == [
            *("narrow", "2.00 s", "8.00 s", "4.00 s", "<b>JAX</b> | *x*"),
            *("2.00x", "4.00x", "1e-7", "1.6x peer: met"),
        ]
        assert "MISSED" in page.locator("#two").inner_text()

        page.get_by_role("link", name="the asv site").click()
        machines = page.get_by_role("combobox").first
        for place, latest_ratio in enumerate(("0.5000", "0.7500")):
            machines.select_option(index=place)
            page.get_by_text(latest_ratio).first.wait_for()
        page.get_by_text("3 revisions").wait_for()
    assert (outside, errors) == ([], [])
