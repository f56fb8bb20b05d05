"""Pages in a real browser with the network off."""

from xml.etree import ElementTree

import pytest

import unbraid as ub
from tests.cycles import create_cycle
from tests.report.models import KINDS, MARKUP, SCRIPT, build_report

LAYOUT_FAULTS = """() => {
  const faults = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
  for (const svg of document.querySelectorAll("svg")) {
    const frame = svg.getBoundingClientRect();
    const texts = [...svg.querySelectorAll("text")].filter((text) => text.checkVisibility({ opacityProperty: true }));
    const boxes = texts.map((text) => text.getBoundingClientRect());
    boxes.forEach((a, i) => {
      if (a.left < frame.left - 2 || a.right > frame.right + 2) faults.push(`cut off: ${texts[i].textContent}`);
      boxes.slice(0, i).forEach((b, j) => {
        const wide = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const high = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (wide > 1 && high > 3) faults.push(`${texts[i].textContent} overlaps ${texts[j].textContent}`);
      });
    });
  }
  return faults;
}"""

WIDE_FONT = "svg text { font-family: monospace !important; font-weight: bold !important; letter-spacing: 0.2em }"


@pytest.mark.parametrize("kind", [*KINDS, "templates"])
def test_each_kind_renders_at_both_widths_with_markup_as_text(open_page, kind):
    report = build_report(kind)
    with open_page(report.html) as page:
        page.wait_for_selector(".explorer[aria-busy=true]", state="detached")
        assert page.inner_text("h1") == report.finding
        assert page.locator(".unbraid :is(img, b, script:not([type]))").count() == 0
        for width, css in (1280, "a {}"), (375, "a {}"), (375, WIDE_FONT), (1280, WIDE_FONT):
            page.add_style_tag(content=css)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("svg:visible").count() >= len(report.charts) > 0
            assert page.evaluate(LAYOUT_FAULTS) == []
            assert kind == "templates" or SCRIPT in page.inner_text("body")


def test_labels_fit_in_scripts_that_the_layout_has_no_font_for(open_page):
    symbols = ["支付服务已经完成订单处理", "Ж" * 14, "W" * 16, "주문 처리 완료"]
    report = ub.fit(create_cycle(symbols).sample(400)).report()
    with open_page(report.html) as page:
        page.add_style_tag(content=WIDE_FONT)
        assert page.evaluate(LAYOUT_FAULTS) == []


def test_hovering_shows_the_event_and_links_save_the_graph(open_page):
    report = build_report("mixture")
    with open_page(report.html) as page:
        page.locator(f"[data-name=stream] .wide .mark-symbol [aria-label^='{SCRIPT}']").first.hover()
        symbol, location, source = page.inner_text("[role=tooltip]").splitlines()
        assert (symbol, location.split()[0], source.split()[-2]) == (SCRIPT, "event", "(source")
        page.hover("h1")
        assert page.locator("[role=tooltip]").is_hidden()
        saved = {}
        for form in "SVG", "DOT":
            with page.expect_download() as download:
                page.locator("[data-name='source 0']").first.get_by_text(form, exact=True).click()
            saved[form] = download.value.path().read_text()
        assert saved["DOT"] == report.graphs["source 0"].dot
        assert len(ElementTree.fromstring(saved["SVG"]).findall(".//{*}g[@aria-label]")) >= 4


def test_a_notebook_view_needs_no_script_and_leaves_the_notebook_alone(open_page):
    view = build_report("mixture")._repr_html_()
    with open_page(f"<!doctype html><meta charset=utf-8><link rel=icon href=data:,><h1>Notes</h1>{view}") as page:
        assert page.locator("script").count() == 0
        assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
        tooltips = page.locator("[data-name=stream] title").all_text_contents()
        assert {tooltip.splitlines()[0] for tooltip in tooltips} == set(MARKUP)
