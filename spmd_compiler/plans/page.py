"""A plan as one HTML page that needs no other file and no script."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.plans.plan import Node
from spmd_compiler.plans.report import HALO_COLUMNS, Plan, halo_rows, shape_text, summary_rows
from spmd_compiler.sharding.placements import chunk_bounds

KIND_COLOURS = {"Replicate": "#b4bcc6", "Partial": "#cc79a7", "Halo": "#e69f00", "Overlap": "#d55e00"}
DIM_COLOURS = ("#009e73", "#7b61c9", "#56b4e9", "#0072b2", "#8a7a1e")
ROW, GUTTER, PICTURE, MAX_DRAWN_SHARDS, MAX_PICTURES = 18, 90, 210, 65, 8
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 24px auto; max-width: 1180px;
  padding: 0 16px }
h1 { font-size: 22px; margin: 0 0 4px; overflow-wrap: anywhere } h2 { font-size: 16px; margin: 20px 0 6px }
table { border-collapse: collapse } td, th { padding: 1px 18px 1px 0; text-align: left; vertical-align: top }
th { white-space: nowrap } td { overflow-wrap: anywhere } .more { font: 12px/1.6 monospace; white-space: pre-wrap }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)); gap: 0 28px }
.tiles { display: flex; flex-wrap: wrap; gap: 12px 22px } figure { margin: 0; width: 230px }
figcaption, .note { font-size: 12px; color: #566170; overflow-wrap: anywhere }
.key { white-space: nowrap; margin-right: 14px } .key i { display: inline-block; width: 11px; height: 11px }
svg text { font: 12px monospace; fill: #1c2430 } svg .faint { fill: #667180 } .wide { overflow-x: auto }
.edge { fill: none; stroke-width: 1.4 } summary { cursor: pointer; font-weight: 600; margin: 8px 0 }
"""


def render_page(plan: Plan, nodes: Sequence[Node], title: str, notes: Mapping[str, str]) -> str:
    """Render a plan as a page, with a drawing of the graph of `nodes`."""
    placements = sorted({_kind(each) for node in nodes for each in node.placements})
    legend = "".join(
        f'<span class="key"><i style="background:{_colour(p)}"></i> {escape(p)}</span> ' for p in placements
    )
    summary = "".join(
        f'<tr><th>{escape(label)}</th><td class="{"" if label else "more"}">{escape(text)}</td></tr>'
        for label, text in [*notes.items(), *summary_rows(plan)]
    )
    halos = f"<details><summary>Halos in closed form</summary>{_table([HALO_COLUMNS, *halo_rows(plan)])}</details>"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{STYLE}</style></head><body>
<h1>{escape(title)}</h1>
<div class="columns"><section><h2>Summary</h2><table>{summary}</table></section>
<section><h2>Memory of a rank over the step</h2>{_memory(plan)}</section></div>
<h2>Tiles and halos</h2><div class="tiles">{"".join(_pictures(plan))}</div>{halos * bool(plan.halos)}
<h2>Graph</h2><p>{legend}</p>{"".join(_graph(plan, nodes, phase) for phase in ("forward", "backward"))}
</body></html>"""


def _kind(placement: str) -> str:
    name, _, rest = placement.partition("(")
    return f"Shard({rest.rstrip(')').split(',')[0]})" if name == "Shard" else name


def _colour(placement: str) -> str:
    kind = _kind(placement)
    return KIND_COLOURS.get(kind) or DIM_COLOURS[int(kind[len("Shard(") : -1]) % len(DIM_COLOURS)]


def _table(rows: Sequence[Sequence[str]]) -> str:
    tags = ["th", *["td"] * len(rows)]
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _rect(x: float, y: float, width: float, height: float, style: str, tip: str = "") -> str:
    title = f"<title>{escape(tip)}</title>" * bool(tip)
    return f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" {style}>{title}</rect>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _memory(plan: Plan) -> str:
    left, top, width, height = 78, 14, 470, 190
    peak, step = max(plan.peak_bytes_per_rank, 1), width / max(len(plan.memory), 1)
    parts = []
    for phase, colour in (("forward", "#0072b2"), ("backward", "#56b4e9")):
        samples = [(left + at * step, each) for at, each in enumerate(plan.memory) if each.phase == phase]
        if samples:
            outline = "".join(f"V{top + height * (1 - each.bytes / peak):.1f}H{x + step:.1f}" for x, each in samples)
            parts.append(f'<path d="M{samples[0][0]:.1f} {top + height}{outline}V{top + height}Z" fill="{colour}"/>')
            parts.append(_text((samples[0][0] + samples[-1][0]) / 2, top + height + 16, phase, 'text-anchor="middle"'))
    for share in (0, 0.5, 1):
        y = top + height * (1 - share)
        parts.append(f'<path d="M{left} {y}h{width}" stroke="#8893a1" stroke-dasharray="3 3"/>')
        parts.append(_text(left - 5, y + 4, format_size(peak * share), 'text-anchor="end"'))
    fullest = max(plan.memory, key=lambda each: each.bytes, default=None)
    note = f'<p class="note">Predicted. It peaks at {escape(fullest.node)}.</p>' if fullest else ""
    return f'<svg viewBox="0 0 556 226" role="img" aria-label="Memory over the step">{"".join(parts)}</svg>{note}'


@dataclass(frozen=True)
class _Side:
    """One dimension of a picture of shards."""

    bounds: Sequence[int]
    own: Sequence[int]  # where one rank's shard starts and stops
    read: Sequence[int]  # the same with its halo
    note: str = ""


def _pictures(plan: Plan) -> Iterator[str]:
    """Draw one picture for each shape that has a halo, or else one of the input."""
    nodes = {node.name: node for node in plan.nodes}
    groups: dict[tuple[int, ...], tuple[Node, dict[int, _Side]]] = {}
    for halo in plan.halos:
        if node := nodes.get(halo.node):
            ranks = len(halo.received)
            rank = max(range(ranks), key=lambda rank: (halo.received[rank], -abs(2 * rank - ranks)))
            note = f"dim {halo.dim} in {ranks}, halo {halo.rows}"
            side = _Side(halo.bounds, halo.bounds[rank : rank + 2], halo.reach[rank], note)
            groups.setdefault(node.shape[2:] or node.shape, (node, {}))[1].setdefault(halo.dim, side)
    for node, sides in list(groups.values())[:MAX_PICTURES]:
        yield _picture(node.module or node.name, node.shape, sides)
    if not groups and plan.input_shape:
        cuts = {dim: chunk_bounds(plan.input_shape[dim], n) for dim, n in zip(plan.shard, plan.mesh) if dim is not None}
        sides = {dim: _Side(cut, cut[:2], cut[:2], f"dim {dim} in {len(cut) - 1}") for dim, cut in cuts.items()}
        yield _picture("input", plan.input_shape, sides)


def _picture(name: str, shape: tuple[int, ...], sides: dict[int, _Side]) -> str:
    """Draw two dimensions of a tensor with their cuts, and around one rank's shard all that it reads."""
    dims = sorted(sorted(range(len(shape)), key=lambda dim: (dim not in sides, -dim))[:2])
    shown = [sides.get(dim) or _Side(*[(0, max(shape[dim], 1))] * 3) for dim in dims]  # type: ignore[arg-type]
    down, across = [_Side((0, 1), (0, 1), (0, 1)), *shown][-2:]
    rows, columns = down.bounds[-1], across.bounds[-1]
    width, height = (max(PICTURE * size / max(rows, columns), 40) for size in (columns, rows))

    def box(xs: Sequence[int], ys: Sequence[int], style: str, tip: str = "") -> str:
        return _rect(xs[0], ys[0], xs[1] - xs[0], ys[1] - ys[0], style, tip)

    def thinned(side: _Side) -> Sequence[int]:
        return [*side.bounds[:: math.ceil(len(side.bounds) / MAX_DRAWN_SHARDS)], side.bounds[-1]]

    lines = "".join([*(f"M{x} 0V{rows}" for x in thinned(across)), *(f"M0 {y}H{columns}" for y in thinned(down))])
    parts = [
        box((0, columns), (0, rows), 'fill="#e6eef5"'),
        box(across.read, down.read, 'fill="#e69f00"', "halo"),
        box(across.own, down.own, 'fill="#0072b2"', "one rank's tile"),
        f'<path d="{lines}" stroke="#8893a1" vector-effect="non-scaling-stroke"/>',
    ]
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {columns} {rows}" preserveAspectRatio="none"'
    caption = "<br>".join(map(escape, [name, shape_text(shape), *(sides[dim].note for dim in sorted(sides))]))
    return f"<figure><svg {size}>{''.join(parts)}</svg><figcaption>{caption}</figcaption></figure>"


def _graph(plan: Plan, nodes: Sequence[Node], phase: str) -> str:
    """Draw a row for each op, in order, with an arc from each operand. Weights are left out."""
    nodes = [node for node in nodes if node.phase == phase and node.op != "input"]
    if not nodes:
        return ""
    rows, sent = {node.name: ROW * (at + 0.6) for at, node in enumerate(nodes)}, {c.node: c for c in plan.collectives}
    arcs, marks, module = [], [], None
    for node in nodes:
        y, colours = rows[node.name], [_colour(each) for each in node.placements] or [KIND_COLOURS["Replicate"]]
        for source in (rows[name] for name in dict.fromkeys(node.inputs) if name in rows):
            bend = GUTTER - min(16 * math.log2((y - source) / ROW + 0.3), 1.25 * GUTTER)
            arcs.append(f'<path class="edge" stroke="{colours[-1]}" d="M{GUTTER} {source:.0f}C{bend:.0f} {source:.0f} ')
            arcs.append(f'{bend:.0f} {y:.0f} {GUTTER} {y:.0f}"/>')
        marks += [_rect(GUTTER + 12 * at, y - 6, 11, 12, f'fill="{each}"') for at, each in enumerate(colours)]
        collective = sent.get(node.name)
        op = f"{collective.kind}, {format_size(collective.bytes)}" if collective else node.op.removeprefix("aten.")
        cells = [
            _text(GUTTER + 56, y + 4, op[:38], 'font-weight="bold" style="fill:#a34700"' * bool(collective)),
            _text(GUTTER + 340, y + 4, shape_text(node.shape)),
            _text(GUTTER + 520, y + 4, ", ".join(node.placements)),
            _text(GUTTER + 790, y + 4, node.module if node.module != module else "", 'class="faint"'),
        ]
        marks.append(f"<g><title>{escape(_tip(node))}</title>{''.join(cells)}</g>")
        module = node.module
    drawing = f'<svg width="1170" height="{ROW * (len(nodes) + 1)}">{"".join(arcs + marks)}</svg>'
    heading = f"<summary>{phase}, {len(nodes)} nodes</summary>"
    return f'<details open>{heading}{_strip(nodes)}<div class="wide">{drawing}</div></details>'


def _strip(nodes: Sequence[Node]) -> str:
    """Draw a whole phase at a glance: a column for each node, and a band for each mesh axis."""
    cells: Iterable[str] = (
        _rect(at, axis, 1.05, 0.9, f'fill="{_colour(placement)}"')
        for at, node in enumerate(nodes)
        for axis, placement in enumerate(node.placements)
    )
    axes = max(len(nodes[0].placements), 1)
    size = f'width="100%" height="{12 * axes}" viewBox="0 0 {len(nodes)} {axes}" preserveAspectRatio="none"'
    return f"<svg {size}>{''.join(cells)}</svg>"


def _tip(node: Node) -> str:
    return f"{node.name} = {node.op}({', '.join(node.inputs)})\n{node.dtype}\n{node.module}\n{node.source}"
