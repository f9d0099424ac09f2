"""What headless Chromium shows. The screenshots stay in pytest's temporary folder."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import tilerank as tr
from support import smooth

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
COLUMN = """name => window.Bokeh?.documents[0] ? [...Bokeh.documents[0].all_models]
    .filter(model => model.type == "ColumnDataSource")
    .flatMap(source => Array.from(source.data[name] ?? [])) : []"""


@pytest.fixture
def page(here):
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        pytest.skip("needs chromium on the PATH, or named by CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser.new_page(viewport={"width": 1200, "height": 700})
        browser.close()


def coloured(page, name):
    """The share of a screenshot that is not grey."""
    page.screenshot(path=name, full_page=True)
    with Image.open(name) as picture:
        return np.mean(np.ptp(np.asarray(picture.convert("RGB")), axis=2) > 25)


def test_the_dashboard_draws_our_tasks_during_a_job(page):
    a = tr.random((8000, 8000)).save("A.zarr")
    with tr.local_cluster(2, "320MiB", dashboard_address="127.0.0.1:0") as client:
        page.goto(client.dashboard_link)
        page.wait_for_function(f"({COLUMN})('worker').length >= 2")
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(lambda: (a @ a).save("C.zarr"))
            finished = f"({COLUMN})('name').filter(name => name == 'multiply-tilerank')"
            page.wait_for_function(f"{finished}.length >= 3", timeout=120_000)
            page.wait_for_function(f"({COLUMN})('memory').some(n => n > 0 && n < 1000)")
            assert not job.done()
            assert coloured(page, "dashboard.png") > 0.03
            assert job.result().report.tasks_run > 3


def test_the_tilerank_page_follows_a_job_and_keeps_its_path_as_text(page):
    a, name = tr.random((8000, 8000)).save("A.zarr"), "<img src=x onerror=alert(1)>.zarr"
    errors = []
    page.on("pageerror", errors.append)
    with tr.local_cluster(2, "320MiB", dashboard_address="127.0.0.1:0") as client:
        page.set_content(client._repr_html_())
        page.goto(page.locator("a").first.get_attribute("href"))
        page.get_by_text("No job is running").wait_for()
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(lambda: (a @ a).save(name))
            for percent in (20, 60):
                bar = "document.querySelector('.meter .bar')"
                page.wait_for_function(f"{bar}?.ariaValueNow >= {percent}", timeout=120_000)
                text, filled = page.inner_text("body"), page.locator("rect.done").count()
                assert re.search(r"Stage 1 of 1: multiply\s+\d+%, [\d.]+ GFLOP/s, \S+ left", text)
                assert len(re.findall(r"\d+ MiB of 320 MiB", text)) == 2
                assert filled >= percent / 100 * page.locator("rect:not(.done)").count() / 2 > 0
                assert coloured(page, f"page-{percent}.png") > 0.01
            job.result()
        page.locator(".state.complete").wait_for()
        assert name in page.inner_text("h2")
        assert not page.locator("img").count()
    page.get_by_text("The scheduler does not answer").wait_for()
    assert not errors


def test_the_displays_render_and_users_text_stays_text(page):
    label = "<img src=x onerror=document.title='ran'>"
    Path("<b>$x$.csv").write_text(f'"","{label}","b"\n"r<1>",1,2\n"&amp;",3,4\n')
    table, a = tr.open("<b>$x$.csv"), tr.random((60_000, 20_000))
    factors = tr.compress(smooth(1500, 1200), "<i>.bllr", tol=1e-7, block=64)
    saved = (a[:3000, :500] @ a[:500, :2000]).save("<u>.zarr")
    shown = [table, a @ a.T, saved, factors, (a @ a.T @ a).plan(), saved.report, factors.report]
    cards = "".join(f"<p>{thing._repr_html_()}" for thing in [*shown, table.head()])
    for theme, style in {"light": "", "dark": "background:#111;color:#eee"}.items():
        page.set_content(f'<!doctype html><body style="font-family:sans-serif;{style}">{cards}')
        assert coloured(page, f"{theme}.png") > 0.01
    assert page.title() == ""
    assert not page.locator("img, i, u, b b").count()
    found = page.locator("body > .tilerank").all()
    assert len(found) == len(shown) + 1
    assert found.pop().inner_text().split()[-3:] == ["&amp;", "3", "4"]
    for card in found:
        assert 40 < card.bounding_box()["height"] < 500
        assert card.locator("svg").first.is_visible()
    for text in ("<b>$x$.csv", label[:30], "r<1>, &amp;", "60,000 × 60,000"):
        assert text in page.inner_text("body")
