"""The explorable page of a log, in a real browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import unbraid as ub
from tests.explain.logs import EXAMPLE, MARKUP, explain_example, write_job_log
from tests.report.models import SCRIPT, build_report
from tests.report.test_browser import LAYOUT_FAULTS
from unbraid._report.pages.baseline import create_diff_report


def get_line_count(page):
    return int(page.inner_text("[role=status]").split()[0].replace(",", ""))


@pytest.mark.parametrize("width", [1280, 375])
def test_zoom_filter_and_drill_down_by_mouse_and_keyboard(open_page, width):
    explanation, text = explain_example(), EXAMPLE.read_text()
    total = len(explanation.events)
    with open_page(explanation.report().html) as page:
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_selector(".explorer[aria-busy=false]")
        timeline, dialog = page.locator(".timeline"), page.locator("dialog")
        expect(timeline.locator("svg")).to_have_attribute("width", str(round(timeline.bounding_box()["width"])))
        assert page.evaluate(LAYOUT_FAULTS) == []
        assert get_line_count(page) == total

        timeline.get_by_text("#1").click()
        expect(dialog.locator("h3")).to_have_text("Incident 1")
        page.keyboard.press("Escape")
        box = timeline.bounding_box()
        start, stop = ({"x": box["width"] * fraction, "y": 60} for fraction in (0.1, 0.3))
        timeline.drag_to(timeline, source_position=start, target_position=stop)
        assert get_line_count(page) == pytest.approx(0.2 * total, rel=0.3)
        timeline.press("0")
        timeline.press("+")
        assert get_line_count(page) == pytest.approx(0.5 * total, rel=0.2)
        first_line = page.locator(".selection .location").first.inner_text()
        timeline.press("ArrowRight")
        assert int(page.locator(".selection .location").first.inner_text()) > int(first_line)
        page.get_by_role("button", name="Whole log").click()

        page.select_option("[name=service]", label="stock")
        assert get_line_count(page) == text.count("stock-1 ")
        page.locator("[name=text]").press_sequentially("RELEASED")
        assert get_line_count(page) == text.count("Released")
        page.locator("[data-action='workflow 0']").press("Enter")
        assert get_line_count(page) == explanation.workflows["event_count"][0]

        page.locator("[data-action='incident 0']").click()
        lines = [int(each) for each in dialog.locator(".location").all_inner_texts()]
        assert lines == explanation.incidents["lines"][0].to_list()[:100]
        dialog.locator(".line button").first.press("Enter")
        identifier = re.search(r"request_id=\w+", text.splitlines()[lines[0] - 1])[0]
        expected = [number for number, line in enumerate(text.splitlines(), 1) if identifier in line]
        assert [int(each) for each in dialog.locator(".location").all_inner_texts()] == expected
        dialog.get_by_text("Back").click()
        dialog.get_by_text("Show on timeline").click()
        assert len(lines) <= get_line_count(page) < total / 4
        page.locator("[data-action='path 0']").press("Enter")
        assert f"{explanation.paths['session_count'][0]} sessions" in dialog.inner_text()
        page.keyboard.press("Escape")
        expect(dialog).to_be_hidden()


def test_markup_in_embedded_lines_stays_text(open_page, tmp_path):
    with open_page(ub.explain_log(write_job_log(tmp_path / "jobs.log")).report(with_lines=True).html) as page:
        page.wait_for_selector(".explorer[aria-busy=false]")
        page.locator(".selection .line button").first.click()
        assert MARKUP in page.inner_text("dialog")
        assert page.locator("img").count() == 0


def drag_by_touch(page, start, stop):
    session = page.context.new_cdp_session(page)
    points = [[{"x": x, "y": y}] for x, y in np.linspace(start, stop, 6).tolist()]
    for kind, touches in ("touchStart", points[0]), *(("touchMove", each) for each in points[1:]), ("touchEnd", []):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})


def test_a_diff_page_zooms_scrolls_and_opens_incidents_by_touch(open_page):
    good = ub.read(EXAMPLE.with_name("checkout-normal.log"))
    bad = ub.read(EXAMPLE, like=good)
    incidents = ub.diff_logs(good, bad)
    report, phone = create_diff_report(incidents, bad), {"width": 375, "height": 667}
    with open_page(report.html, viewport=phone, has_touch=True, is_mobile=True) as page:
        page.wait_for_selector(".explorer[aria-busy=false]")
        timeline, dialog = page.locator(".timeline"), page.locator("dialog")
        assert page.evaluate(LAYOUT_FAULTS) == []
        assert page.locator("td code").first.inner_text().split() == incidents["text"][0].split()
        page.locator("[data-action='incident 0']").tap()
        lines = [int(each) for each in dialog.locator(".location").all_inner_texts()]
        assert lines == incidents["lines"][0].to_list()[:100]
        dialog.get_by_text("Close").tap()

        timeline.evaluate("(element) => element.scrollIntoView({ block: 'center' })")
        timeline.get_by_text("#1").tap()
        expect(dialog.locator("h3")).to_have_text("Incident 1")
        dialog.get_by_text("Close").tap()
        box = timeline.bounding_box()
        left, y = box["x"] + 0.1 * box["width"], box["y"] + 100
        drag_by_touch(page, (left, y), (left + 0.3 * box["width"], y))
        expect(page.locator("[role=status]")).not_to_contain_text(f"{len(bad):,} lines")
        zoomed_count, scroll_position = get_line_count(page), page.evaluate("scrollY")
        assert zoomed_count == pytest.approx(0.3 * len(bad), rel=0.3)
        drag_by_touch(page, (left, y), (left, y + 100))
        page.wait_for_function("(position) => scrollY < position", arg=scroll_position)
        assert get_line_count(page) == zoomed_count
        expect(dialog).to_be_hidden()


def test_a_check_page_opens_the_case_of_a_finding_with_markup_as_text(open_page):
    with open_page(build_report("check").html) as page:
        page.wait_for_selector(".explorer[aria-busy=false]")
        page.locator("[data-action='incident 0']").press("Enter")
        page.locator("dialog .line button").first.press("Enter")
        assert page.locator("dialog .location").all_inner_texts() == ["28", "29"]
        assert SCRIPT in page.inner_text("dialog")
