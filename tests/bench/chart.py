"""Draws docs/speed.svg and docs/disk.svg, from tables in docs/performance.md."""

import html
import itertools
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
ENGINES = {"kmoe": "#0d8a7d", "ik_llama.cpp": "#e09a26", "llama.cpp": "#8f9ab8"}
LABELS, BARS, GAP, ROW, TOP = 260, 230, 70, 44, 56


def read_rows(heading: str) -> list[list[str]]:
    """The rows of the first table under that heading."""
    lines = (DOCS / "performance.md").read_text().split(f"# {heading}\n")[1].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), lines))
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in list(table)[2:]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words.replace("`", ""))}</text>'


def bars(x: int, y: int, cell: str) -> list[str]:
    """A cell is each engine's rate, between slashes, or a dash. Each cell has its own scale."""
    rates = [float(rate) if rate.strip() != "–" else 0 for rate in cell.split("/")]
    shapes = []
    for place, (rate, colour) in enumerate(zip(rates, ENGINES.values(), strict=False)):
        if not rate:
            continue
        top, width = y + 12 * place, BARS * rate / max(rates)
        shapes += [f'<rect x="{x}" y="{top}" width="{width:.0f}" height="10" fill="{colour}"/>']
        shapes += [text(x + width + 4, top + 9, f"{rate:g}", 'font-size="10"')]
    return shapes


def write(name: str, width: int, height: int, shapes: list[str]) -> None:
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    (DOCS / name).write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


def draw_disk() -> None:
    rows, shapes, colour = read_rows("Experts on disk"), [], ENGINES["kmoe"]
    for column, name in (1, "Prefill"), (2, "Decode"):
        left, rates = 40 + 360 * (column - 1), {float(row[0][:-1]): float(row[column]) for row in rows}
        points = [(left + 3 * percent, 210 - 160 * rate / max(rates.values())) for percent, rate in rates.items()]
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        shapes += [text(left, 22, f"{name}, tokens a second", 'font-weight="bold"')]
        shapes += [f'<path d="M{left} 40V210h300" fill="none" stroke="#999"/>', text(left - 12, 214, "0")]
        shapes += [f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>']
        for (x, y), rate in zip(points, rates.values(), strict=True):
            shapes += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="{colour}"/>']
            shapes += [text(x - 4, y - 5, f"{rate:g}", 'font-size="10" text-anchor="end"')]
        shapes += [
            text(left + 3 * percent, 226, f"{percent}%", 'text-anchor="middle"') for percent in range(0, 101, 20)
        ]
        shapes += [text(left + 150, 246, "of the weights in RAM", 'text-anchor="middle" fill="#666"')]
    write("disk.svg", 740, 260, shapes)


def draw_speed() -> None:
    rows = read_rows("Beside other engines")
    columns = {"Prefill": LABELS, "Decode": LABELS + BARS + GAP}
    shapes = [text(x, TOP - 10, f"{name}, tokens a second", 'font-weight="bold"') for name, x in columns.items()]
    for place, (name, colour) in enumerate(ENGINES.items()):
        x = LABELS + 120 * place
        shapes += [f'<rect x="{x}" y="12" width="10" height="10" fill="{colour}"/>', text(x + 15, 21, name)]
    for place, (case, kernels, prefill, decode, *_) in enumerate(rows):
        y = TOP + ROW * place
        shapes += [text(12, y + 13, case), text(12, y + 27, kernels, 'fill="#666" font-size="10"')]
        shapes += bars(columns["Prefill"], y, prefill) + bars(columns["Decode"], y, decode)
    write("speed.svg", LABELS + 2 * (BARS + GAP), TOP + ROW * len(rows), shapes)


if __name__ == "__main__":
    draw_speed()
    draw_disk()
