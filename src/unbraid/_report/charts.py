"""Vega-Lite charts, which are rendered to SVG when the page is written, so that reading it needs no script."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import vl_convert
from numpy.typing import NDArray

from unbraid._report.formatting import (
    ALERT_COLOR,
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    format_label,
    format_timestamp,
    measure_text,
    parse_svg,
    serialize_svg,
    set_text_width,
    set_tooltip,
    tint_color,
    truncate_labels,
    write_text,
)
from unbraid._text import format_percent
from unbraid.errors import InputError

Spec = dict[str, Any]
Row = dict[str, Any]

DESKTOP_WIDTH = 960
MOBILE_WIDTH = 330

PIXEL_X = {"field": "x", "type": "quantitative", "scale": None, "axis": None}
"""An x channel without a scale."""

_BOLD_WIDTH_RATIO = 1.07

_CONFIG = {
    "font": "Arial, Liberation Sans, Helvetica, sans-serif",
    "view": {"stroke": None},
    "text": {"color": TEXT_COLOR, "fontSize": 12},
    "axis": {
        **{"labelColor": MUTED_COLOR, "labelFontSize": 11, "labelOverlap": "greedy", "labelSeparation": 8},
        **{"titleColor": MUTED_COLOR, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eceef1"},
        **{"domainColor": "#c5cad3", "tickColor": "#c5cad3", "labelFlush": True, "aria": False},
    },
}


@dataclass(frozen=True, eq=False, repr=False)
class Chart:
    """A chart of a report. `spec` is its Vega-Lite specification, which `altair.Chart.from_dict` takes."""

    name: str
    build_spec: Callable[[int], Spec]
    """Builds the specification for a width in pixels. A narrow chart has fewer marks, and the same font size."""
    is_small: bool = False
    """Whether the chart is rendered only at `MOBILE_WIDTH`."""

    @cached_property
    def spec(self) -> Spec:
        return self._build_full_spec(MOBILE_WIDTH if self.is_small else DESKTOP_WIDTH)

    @cached_property
    def svg(self) -> str:
        return _render_svg(self.spec)

    @cached_property
    def narrow_svg(self) -> str:
        return self.svg if self.is_small else _render_svg(self._build_full_spec(MOBILE_WIDTH))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the chart as SVG."""
        if Path(path).suffix.lower() != ".svg":
            raise InputError(f"{path}: a chart is saved as SVG. Use the extension .svg.")
        write_text(self.svg, path)

    def _build_full_spec(self, width: int) -> Spec:
        size = {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}}
        return {**size, "config": _CONFIG, **self.build_spec(width)}

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"Chart({self.name!r})"


def build_chart_spec(height: float, *layers: Spec) -> Spec:
    return {"height": height, "layer": [each for each in layers if each["data"]["values"]] or list(layers[:1])}


def build_layer(mark: str | Spec, rows: Sequence[Row], **channels: Spec) -> Spec:
    """Build a layer with a mark for each of `rows`, whose keys are channels or `tooltip`.

    `y`, `y2` and `color` are pixels and CSS colors unless `channels` gives them a scale. User text must be passed
    only as `text` or `tooltip`, so that Vega never evaluates it as a field name or an expression.
    """
    first = rows[0] if rows else {}
    encoding: Spec = {name: {"field": name} for name in ("x2", "y2", "text") if name in first}
    for name, kind in ("y", "quantitative"), ("color", "nominal"), ("fill", "nominal"), ("opacity", "quantitative"):
        if name in first:
            encoding[name] = {"field": name, "type": kind, "scale": None, "axis" if name == "y" else "legend": None}
    if "tooltip" in first:
        encoding["description"] = {"field": "tooltip"}
    style = {"type": mark} if isinstance(mark, str) else mark
    return {
        "data": {"values": list(rows)},
        "mark": {**style, "aria": "description" in encoding},
        "encoding": encoding | channels,
    }


def build_axis(field: str, title: str | None, start: float, stop: float, scale: str = "linear", **axis: Any) -> Spec:
    """Build a channel with an axis from `start` to `stop`. On the scale `utc`, values are Unix milliseconds."""
    return {
        "field": field,
        "type": "temporal" if scale == "utc" else "quantitative",
        "scale": {"type": scale, "domain": [start, stop if stop > start else start + 1], "nice": False},
        "axis": {"title": title, **axis},
    }


def build_integer_axis(title: str, start: float, stop: float, width: int) -> Spec:
    """Build an x channel with integer ticks."""
    return build_axis("x", title, start, stop, grid=False, format=",d", tickMinStep=1, tickCount=width // 100)


def build_heading_layer(rows: Sequence[Row]) -> Spec:
    """Build the labels above tracks, which can use the full width."""
    return build_layer(
        {"type": "text", "align": "left", "baseline": "bottom", "fontWeight": "bold"}, rows, x={"value": 0}
    )


def build_row_label_layer(rows: Sequence[Row]) -> Spec:
    return build_layer({"type": "text", "align": "right", "baseline": "middle", "dx": -8}, rows, x={"value": 0})


def build_legend(names: Sequence[str], colors: Sequence[str], width: int) -> tuple[int, list[Spec]]:
    """Return the height and the layers of a legend, in as many columns as fit in `width`."""
    column = math.ceil(max(measure_text(name, 12) for name in names)) + 30
    column_count = max(width // column, 1)
    anchors = [
        {"x": 5 + index % column_count * column, "y": 6 + index // column_count * 17} for index in range(len(names))
    ]
    dots = [{**anchor, "color": color} for anchor, color in zip(anchors, colors, strict=False)]
    text_marks = [{**anchor, "text": name} for anchor, name in zip(anchors, names, strict=True)]
    return anchors[-1]["y"] + 18, [
        build_layer({"type": "circle", "size": 70, "opacity": 1}, dots, x=PIXEL_X),
        build_layer({"type": "text", "align": "left", "dx": 9}, text_marks, x=PIXEL_X),
    ]


def _render_svg(spec: Spec) -> str:
    root = parse_svg(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))
    for element in list(root.iter()):
        if tooltip := element.attrib.pop("aria-label", ""):
            set_tooltip(element, tooltip)
        for name in "role", "aria-roledescription":
            element.attrib.pop(name, None)
    # Vega measures text with the fonts of this machine, which may lack a script, so the view box can be too narrow.
    extents = [0, int(root.attrib["width"]), *_pin_text_widths(root, 0)]
    left, right = math.floor(min(extents)), math.ceil(max(extents))
    root.attrib.update(viewBox=f"{left} 0 {right - left} {root.attrib['height']}", width=str(right - left))
    return serialize_svg(root)


def _pin_text_widths(element: Element, x: float) -> Iterator[float]:
    """Fix the width of each text under `element`, whose parent is at `x`. Yield the x of each text's two ends."""
    transform = element.get("transform", "")
    if translation := re.match(r"translate\(([^,]+),", transform):
        x += float(translation[1])
    if element.tag == "text" and element.text:
        width = measure_text(element.text, float(element.attrib["font-size"].removesuffix("px")))
        width *= _BOLD_WIDTH_RATIO if element.get("font-weight") == "bold" else 1
        set_text_width(element, width)
        if "rotate" not in transform and element.get("opacity") != "0":
            left = x - width * {"start": 0, "middle": 0.5, "end": 1}[element.get("text-anchor", "start")]
            yield from (left, left + width)
    for child in element:
        yield from _pin_text_widths(child, x)


BAR_ROW_HEIGHT = 22


def build_bar_chart(name: str, names: Sequence[object], fractions: Iterable[float], colors: Sequence[str]) -> Chart:
    values = [float(fraction) for fraction in fractions]

    def build_spec(width: int) -> Spec:
        x = build_axis("x", None, 0, 1.25 * max(values), format="%", tickCount=4)
        marks, labels, row_labels = [], [], []
        for row, (each, label, fraction) in enumerate(zip(names, truncate_labels(names, 20), values, strict=True)):
            y, tooltip = (row + 0.5) * BAR_ROW_HEIGHT, f"{format_label(each)}\n{format_percent(fraction)}"
            marks.append({"x": 0, "x2": fraction, "y": y - 7, "y2": y + 7, "color": colors[row], "tooltip": tooltip})
            labels.append({"x": fraction, "y": y, "text": format_percent(fraction)})
            row_labels.append({"y": y, "text": label, "tooltip": tooltip})
        text_marks = {"type": "text", "align": "left", "dx": 4, "fontSize": 11}
        return build_chart_spec(
            BAR_ROW_HEIGHT * len(values),
            build_layer("rect", marks, x=x),
            build_layer(text_marks, labels, x=x),
            build_row_label_layer(row_labels),
        )

    return Chart(name, build_spec, is_small=True)


HEAT_MAP_ROW_HEIGHT = 24
MIN_SHOWN_PROBABILITY = 0.005


def build_heat_map(name: str, matrix: NDArray[np.float64], row_names: list[str], column_names: list[str]) -> Chart:
    """Plot the probability of each of `column_names` after each of `row_names`."""

    def build_spec(width: int) -> Spec:
        row_labels, column_labels = truncate_labels(row_names, width // 30), truncate_labels(column_names, 18)
        left, label_width = 7 * max(map(len, row_labels)) + 12, 7 * max(map(len, column_labels))
        cell_width = min((width - left - 12) / len(column_names), 72)
        is_rotated = label_width > cell_width - 4
        top, cells, values = label_width + 8 if is_rotated else 20, [], []
        xs = (left + (np.arange(len(column_names)) + 0.5) * cell_width).tolist()
        ys = (top + (np.arange(len(row_names)) + 0.5) * HEAT_MAP_ROW_HEIGHT).tolist()
        for (row, column), probability in np.ndenumerate(matrix):
            x, y, text = xs[column] - cell_width / 2, ys[row] - HEAT_MAP_ROW_HEIGHT / 2, format_percent(probability)
            tooltip = f"After {format_label(row_names[row])}\n{format_label(column_names[column])}: {text}"
            box = {"x": x, "x2": x + cell_width - 1, "y": y, "y2": y + HEAT_MAP_ROW_HEIGHT - 1}
            cells.append({**box, "color": tint_color(PALETTE[0], 0.03 + 0.6 * probability**0.5), "tooltip": tooltip})
            if cell_width >= 36 and probability >= MIN_SHOWN_PROBABILITY:
                values.append({"x": xs[column], "y": ys[row], "text": text, "tooltip": tooltip})
        row_marks = [
            {"x": left - 6, "y": y, "text": label, "tooltip": format_label(name)}
            for y, label, name in zip(ys, row_labels, row_names, strict=True)
        ]
        column_marks = [
            {"x": x, "y": top - 10 + 5 * is_rotated, "text": label, "tooltip": format_label(name)}
            for x, label, name in zip(xs, column_labels, column_names, strict=True)
        ]
        rotation = {"angle": 270, "align": "left"} if is_rotated else {}
        return build_chart_spec(
            top + len(row_names) * HEAT_MAP_ROW_HEIGHT,
            build_layer("rect", cells, x=PIXEL_X),
            build_layer({"type": "text", "fontSize": 11}, values, x=PIXEL_X),
            build_layer({"type": "text", "align": "right"}, row_marks, x=PIXEL_X),
            build_layer({"type": "text", **rotation}, column_marks, x=PIXEL_X),
        )

    return Chart(name, build_spec)


SERIES_BIN_COUNT = 240

_TIME_FORMATS = {"milliseconds": ":%S.%L", "seconds": "%H:%M:%S", "minutes": "%H:%M", "hours": "%H:%M"}
_TIME_FORMATS |= {"date": "%b %d", "week": "%b %d"}


def build_position_axis(title: str, start: float, stop: float, has_timestamps: bool, width: int) -> Spec:
    """Build an x channel of Unix milliseconds, or of the integers that `title` names."""
    if not has_timestamps:
        return build_integer_axis(title, start, stop, width)
    title = f"time, from {format_timestamp(int(start // 1000) * 10**6)}"
    return build_axis("x", title, start, stop, "utc", format=_TIME_FORMATS, tickCount=max(width // 110, 4), grid=False)


def _find_bin_peaks(
    positions: NDArray[np.float64], values: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """For each non-empty bin of `positions`, return the index of its maximum in `values`, and its mean."""
    low, span = positions.min(), max(np.ptp(positions), 1e-9)
    bins = ((positions - low) * ((SERIES_BIN_COUNT - 0.001) / span)).astype(np.intp)
    maxima, counts = np.full(SERIES_BIN_COUNT, -np.inf), np.bincount(bins, minlength=SERIES_BIN_COUNT)
    np.maximum.at(maxima, bins, values)
    peak_indices = np.flatnonzero(values == maxima[bins])
    first = np.zeros(SERIES_BIN_COUNT, np.intp)
    first[bins[peak_indices[::-1]]] = peak_indices[::-1]
    return first[counts > 0], np.bincount(bins, values, SERIES_BIN_COUNT)[counts > 0] / counts[counts > 0]


def build_surprisal_chart(
    positions: NDArray[np.float64],
    bits: NDArray[np.float64],
    tooltip: Callable[[int], str],
    *,
    title: str,
    has_timestamps: bool,
    threshold: float | None = None,
) -> Chart:
    """Plot the maximum of `bits` in each bin as a point, and the mean as a line. Anomalies are triangles."""
    finite = np.isfinite(bits)
    max_bits = float(bits.max(initial=0, where=finite))
    if not finite.all():  # A model with explicit probabilities can assign 0 to an event.
        max_bits = 1.2 * max_bits + 1
        bits = np.minimum(bits, max_bits)
    peak_indices, means = _find_bin_peaks(positions, bits)
    marks = [
        {"x": float(positions[peak]), "y": float(bits[peak]), "tooltip": tooltip(peak)}
        for peak in peak_indices.tolist()
    ]
    is_anomaly = bits[peak_indices] > (np.inf if threshold is None else threshold)
    mean = [{"x": mark["x"], "y": value} for mark, value in zip(marks, means.tolist(), strict=True)]
    levels = [] if threshold is None else [{"y": threshold, "tooltip": f"The threshold: {threshold:.3g} bits"}]
    start, stop = float(positions.min()), float(positions.max())

    def build_spec(width: int) -> Spec:
        x = build_position_axis(title, start, stop, has_timestamps, width)
        y = build_axis("y", "surprise, bits", 0, 1.1 * max(max_bits, threshold or 0), tickCount=5)
        size = 30 if width > 500 else 14
        circle = {"type": "circle", "color": PALETTE[0], "size": size, "opacity": 0.8}
        triangle = {"type": "point", "shape": "triangle", "filled": True, "color": ALERT_COLOR, "size": 50 + size}
        return build_chart_spec(
            200,
            build_layer(circle, list(compress(marks, ~is_anomaly)), x=x, y=y),
            build_layer(
                {"type": "line", "color": "#8a93a0", "strokeWidth": 1}, mean * (len(marks) < len(bits)), x=x, y=y
            ),
            build_layer({"type": "rule", "strokeDash": [4, 3], "color": TEXT_COLOR}, levels, y=y),
            build_layer({**triangle, "opacity": 1}, list(compress(marks, is_anomaly)), x=x, y=y),
        )

    return Chart("surprise", build_spec)
