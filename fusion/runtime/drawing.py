"""Draws programs as SVG, with a colour for each segment. A value that several segments compute appears in each."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import networkx as nx

from fusion.ir.graph import topological
from fusion.ir.printer import format_type, op_name
from fusion.ir.tensor import Input, Tensor
from fusion.runtime.program import Fused, Program
from fusion.scheduler.schedule.manual.stages import ManualKernels
from fusion.scheduler.segment import Rejection

_WIDTH, _HEIGHT, _GAP, _ROW = 150, 34, 18, 62
_LABEL_LENGTH = 24
_INPUT_COLOUR, _LIBRARY_COLOUR = "white", "#d9d9d9"
_GOLDEN_ANGLE = 137.5
"""Hues this far apart stay distinct however many there are."""


class _Box(NamedTuple):
    """One value, as drawn in one segment."""

    value: Tensor
    step: int | None
    """The step that computes it."""


def draw(programs: Sequence[Program]) -> str:
    """The programs one below another, each beside its legend."""
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"})
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    hues = (f"hsl({(200 + number * _GOLDEN_ANGLE) % 360:.0f}, 70%, 82%)" for number in itertools.count())
    right, top = 0.0, float(_GAP)
    for program in programs:
        group = SubElement(svg, "g", transform=f"translate({_GAP} {top})")
        width, height = _draw_program(group, program, hues)
        right, top = max(right, width), top + height + _GAP
    svg.attrib.update(width=f"{right + 2 * _GAP:.0f}", height=f"{top:.0f}")
    return tostring(svg, encoding="unicode")


def _draw_program(group: Element, program: Program, hues: Iterator[str]) -> tuple[float, float]:
    colours = [next(hues) if isinstance(step, Fused) else _LIBRARY_COLOUR for step in program.steps]
    for number, (step, colour) in enumerate(zip(program.steps, colours)):
        _box(group, 0, number * (_HEIGHT + 4), colour, f"segment {number}", _runner(step, program)).set(
            "class", "legend"
        )
    flow = _flow(program)
    places = {box: ((column + 1) * (_WIDTH + _GAP) + _GAP, row * _ROW) for box, (column, row) in _grid(flow).items()}
    for source, user in flow.edges:
        (x0, y0), (x1, y1) = ((x + _WIDTH / 2, y) for x, y in (places[source], places[user]))
        # An edge that skips rows bows out, so that it does not hide behind the boxes between.
        bow = 0 if y1 - y0 == _ROW else _WIDTH * 0.8
        path = f"M{x0} {y0 + _HEIGHT} C{x0 + bow} {y0 + _ROW} {x1 + bow} {y1 + _HEIGHT - _ROW} {x1} {y1}"
        weight = "1" if source.step == user.step else "2.5"
        SubElement(group, "path", {"d": path, "fill": "none", "stroke": "#555", "stroke-width": weight})
    names = {x: f"t{number}" for number, x in enumerate(program.graph.nodes)}
    for (x, owner), place in places.items():
        colour = _INPUT_COLOUR if owner is None else colours[owner]
        _box(group, *place, colour, f"{names.get(x, '')} {op_name(x)}", format_type(x)).set("class", "value")
    right = max((x for x, _ in places.values()), default=0) + 1.2 * _WIDTH
    return right, max([len(program.steps) * (_HEIGHT + 4), *(y + _HEIGHT for _, y in places.values())])


def _runner(step: Fused | Tensor, program: Program) -> str:
    if not isinstance(step, Fused):
        return "ATen"
    scheduler = None if isinstance(step.work, ManualKernels) else program.target.scheduler_for(step.work)
    return "manual" if scheduler is None or isinstance(scheduler, Rejection) else scheduler.NAME


def _flow(program: Program) -> nx.DiGraph[_Box]:
    flow: nx.DiGraph[_Box] = nx.DiGraph()
    stored: dict[Tensor, _Box] = {x: _Box(x, None) for x in program.graph.nodes if isinstance(x, Input)}
    flow.add_nodes_from(stored.values())
    for number, step in enumerate(program.steps):
        if isinstance(step, Fused):
            written, computed = list(step.segment.writes), step.segment.computed
        else:
            written = program.graph.results_of(step)
            computed = [x for x in topological(written, stored) if x not in stored]
        own = {x: _Box(x, number) for x in computed}
        flow.add_nodes_from(own.values())
        flow.add_edges_from((own.get(operand) or stored[operand], own[x]) for x in computed for operand in x.tensors)
        stored.update((x, own[x]) for x in written if x in own)
    return flow


def _grid(flow: nx.DiGraph[_Box]) -> dict[_Box, tuple[int, int]]:
    """Gives each value a column and a row: the row above its first user, in the order of its users."""
    rows = list(nx.topological_generations(flow.reverse(copy=False)))
    grid: dict[_Box, tuple[int, int]] = {}
    for height, row in enumerate(rows):
        row.sort(key=lambda box: statistics.fmean([grid[user][0] for user in flow.successors(box)] or [0]))
        grid.update((box, (column, len(rows) - 1 - height)) for column, box in enumerate(row))
    return {box: grid[box] for box in flow}


def _box(parent: Element, x: float, y: float, colour: str, *lines: str) -> Element:
    group = SubElement(parent, "g", transform=f"translate({x} {y})")
    SubElement(group, "title").text = ": ".join(lines)
    SubElement(group, "rect", width=str(_WIDTH), height=str(_HEIGHT), rx="5", fill=colour, stroke="#555")
    for number, line in enumerate(lines):
        label = SubElement(group, "text", {"x": str(_WIDTH // 2), "y": str(14 + 14 * number), "text-anchor": "middle"})
        label.text = line if len(line) <= _LABEL_LENGTH else f"{line[: _LABEL_LENGTH - 1]}…"
    return group
