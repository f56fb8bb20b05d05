"""Graphs, with layout by Graphviz."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from unbraid._report.formatting import (
    MUTED_COLOR,
    TEXT_COLOR,
    count_columns,
    parse_svg,
    serialize_svg,
    set_text_width,
    set_tooltip,
    write_text,
)
from unbraid.errors import InputError

FONT = "Menlo, Consolas, 'Liberation Mono', 'DejaVu Sans Mono', monospace"
NODE_FONT_SIZE, EDGE_FONT_SIZE, LINE_HEIGHT = 12, 11, 15
POINTS_PER_INCH = 72
GLYPH_WIDTH = 0.61
"""The advance width of a monospaced font, as a fraction of the font size."""

_TREE_ATTRIBUTES = "graph [rankdir=LR, nodesep=0.06, ranksep=0.4]; edge [dir=none, tailport=e, headport=w]"
_FLOW_ATTRIBUTES = "graph [nodesep=0.2, ranksep=0.25]"


@dataclass(frozen=True)
class Node:
    lines: Sequence[str]
    tooltip: str
    fill: str
    border: str


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    label: str = ""
    tooltip: str = ""
    strength: float = 0.0
    """From 0 to 1. A strong edge is thicker, and the layout keeps it short and straight."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A graph of a report, as `svg` or as `dot`."""

    name: str
    nodes: Sequence[Node]
    edges: Sequence[Edge]
    is_tree: bool = False

    @cached_property
    def dot(self) -> str:
        """The graph in the DOT language."""
        nodes = [f"label={_quote_dot(*node.lines)}, tooltip={_quote_dot(node.tooltip)}" for node in self.nodes]
        return self._format_dot(nodes, [f"label={_quote_dot(edge.label)}" for edge in self.edges])

    @cached_property
    def svg(self) -> str:
        """The graph as SVG.

        Graphviz lays out empty boxes, and the text is inserted afterwards. Otherwise it would measure the text with the
        installed fonts, of which there may be none, and print warnings.
        """
        import pygraphviz

        boxes = []
        for index, node in enumerate(self.nodes):
            width = (max(map(count_columns, node.lines)) * NODE_FONT_SIZE * GLYPH_WIDTH + 16) / POINTS_PER_INCH
            height = (len(node.lines) * LINE_HEIGHT + 9) / POINTS_PER_INCH
            boxes.append(f'class="n{index}", label="", fixedsize=true, width={width:.3f}, height={height:.3f}')
        placeholders = [f'class="e{index}"' + _reserve_label_space(edge.label) for index, edge in enumerate(self.edges)]
        root = parse_svg(pygraphviz.AGraph(string=self._format_dot(boxes, placeholders)).draw(format="svg", prog="dot"))
        groups = root.findall(".//g")
        # Edge labels are drawn last, with a white outline, so that no edge obscures one.
        outline = {"stroke": "white", "stroke-width": "3", "paint-order": "stroke", "pointer-events": "none"}
        labels = SubElement(groups[0], "g", outline)
        for group in groups:
            set_tooltip(group, "")
            kind, _, name = group.get("class", "").partition(" ")
            if kind == "node":
                node = self.nodes[int(name[1:])]
                _add_centered_text(group, group[0], node.lines, NODE_FONT_SIZE, TEXT_COLOR)
                set_tooltip(group, node.tooltip)
            elif kind == "edge":
                edge = self.edges[int(name[1:])]
                if edge.label:
                    _add_centered_text(labels, group[-1], [edge.label], EDGE_FONT_SIZE, MUTED_COLOR)
                    group.remove(group.findall("polygon")[-1])
                set_tooltip(group, edge.tooltip)
        for side in "width", "height":
            root.set(side, root.attrib[side].removesuffix("pt"))
        root.set("font-family", FONT)
        return serialize_svg(root)

    @property
    def width(self) -> int:
        """In pixels."""
        return int(re.findall(r'width="(\d+)', self.svg[:300])[0])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the graph to `path` as SVG or DOT, according to its extension."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".dot", ".gv"):
            raise InputError(f"{path}: a graph is saved as SVG or DOT. Use the extension .svg or .dot.")
        write_text(self.svg if suffix == ".svg" else self.dot, path)

    def _format_dot(self, nodes: Sequence[str], edges: Sequence[str]) -> str:
        lines = [
            _TREE_ATTRIBUTES if self.is_tree else _FLOW_ATTRIBUTES,
            f'node [shape=box, style="rounded,filled", fontname=monospace, fontsize={NODE_FONT_SIZE}]',
            f"edge [fontname=monospace, fontsize={EDGE_FONT_SIZE}, arrowsize=0.6]",
        ]
        for index, (node, text) in enumerate(zip(self.nodes, nodes, strict=True)):
            lines.append(f'n{index} [{text}, fillcolor="{node.fill}", color="{node.border}"]')
        for edge, text in zip(self.edges, edges, strict=True):
            thickness = 0.8 + (1 if edge.source == edge.target else 2.2) * edge.strength
            style = f'penwidth={thickness:.1f}, color="{"#4a5361" if edge.strength > 0.3 else "#98a0ac"}"'
            lines.append(f"n{edge.source} -> n{edge.target} [{text}, {style}, weight={1 + round(9 * edge.strength)}]")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {len(self.nodes)} nodes, {len(self.edges)} edges)"


def _quote_dot(*lines: str) -> str:
    """Quote `lines` as a DOT string, in which Graphviz also interprets backslashes and entities."""
    text = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n")
    return f'"{text}"'


def _reserve_label_space(label: str) -> str:
    size = f'width="{round(len(label) * EDGE_FONT_SIZE * GLYPH_WIDTH) + 16}" height="13"'
    return f', label=<<table border="0" bgcolor="white" {size}><tr><td></td></tr></table>>' if label else ""


def _add_centered_text(group: Element, shape: Element, lines: Sequence[str], size: int, color: str) -> None:
    """Add `lines` to `group`, centered on `shape`."""
    points = re.findall(r"(-?[\d.]+),(-?[\d.]+)", shape.get("d") or shape.attrib["points"])
    x, y = ((min(map(float, values)) + max(map(float, values))) / 2 for values in zip(*points, strict=True))
    for index, line in enumerate(lines):
        baseline = y + (index - (len(lines) - 1) / 2) * LINE_HEIGHT + size / 3
        style = {"text-anchor": "middle", "font-size": str(size), "fill": color}
        text = SubElement(group, "text", style, x=f"{x:.1f}", y=f"{baseline:.1f}")
        text.text = line
        set_text_width(text, count_columns(re.sub(" +", " ", line.strip())) * size * GLYPH_WIDTH)
