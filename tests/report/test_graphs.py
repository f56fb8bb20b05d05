"""State graphs, and their export."""

from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

import unbraid as ub
from tests.cycles import create_cycle
from tests.report.models import MARKUP, build_long_template_mixture, build_report
from unbraid._report.flow_graph import FlowGraph


def get_texts(svg):
    return {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}


def test_svg_and_dot_files_spell_every_symbol_as_it_is(tmp_path, capfd):
    graph = FlowGraph.from_chain(create_cycle(MARKUP)).build_graph("steps", "#0072b2")
    graph.save(tmp_path / "steps.svg")
    graph.save(tmp_path / "steps.dot")
    assert capfd.readouterr() == ("", "")
    drawn_from_dot = pygraphviz.AGraph(string=(tmp_path / "steps.dot").read_text()).draw(format="svg", prog="dot")
    assert get_texts((tmp_path / "steps.svg").read_text()) == get_texts(drawn_from_dot) == {*MARKUP, "100%"}
    with pytest.raises(ub.InputError, match="SVG or DOT"):
        graph.save(tmp_path / "steps.png")


def test_of_300_long_templates_the_main_cycle_comes_first_under_distinct_labels():
    graph, names = build_report("templates").graphs["source 0"], build_long_template_mixture()[1]
    shown = [node.tooltip.splitlines()[0] for node in graph.nodes]
    assert len(shown) == len({tuple(node.lines) for node in graph.nodes}) == 12
    assert all(
        f"step {names.index(name)} " in " ".join(node.lines) for name, node in zip(shown, graph.nodes, strict=True)
    )
    arrows = {(shown[edge.source], shown[edge.target]) for edge in graph.edges}
    assert {(names[step], names[(step + 1) % 8]) for step in range(8)} <= arrows


@pytest.mark.parametrize("seed", range(5))
def test_every_box_of_a_process_can_be_reached_from_its_start(seed):
    rng = np.random.default_rng(seed)
    # Busy loops, joined by steps that are rare beside them.
    cases = [[s for pair in range(6) for s in [2 * pair, 2 * pair + 1] * rng.integers(1, 40)] for _ in range(20)]
    graph = FlowGraph.from_chain(ub.fit(cases, order=1, structure="full")).build_graph("steps", "#0072b2")
    reached = {0}
    for _ in graph.nodes:
        reached |= {edge.target for edge in graph.edges if edge.source in reached}
    assert len(reached) == len(graph.nodes) == 14
