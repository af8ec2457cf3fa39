"""Draws docs/speed.svg from the first table of docs/performance.md."""

import html
import itertools
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
ENGINES = {"kmoe": "#0d8a7d", "ik_llama.cpp": "#e09a26", "llama.cpp": "#8f9ab8"}
LABELS, BARS, GAP, ROW, TOP = 260, 230, 70, 44, 56


def read_rows() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), lines))
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in list(table)[2:]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words.replace("`", ""))}</text>'


def bars(x: int, y: int, cell: str) -> list[str]:
    """A cell is each engine's rate, between slashes. Each cell has its own scale."""
    rates = [float(rate) for rate in cell.split("/")]
    shapes = []
    for place, (rate, colour) in enumerate(zip(rates, ENGINES.values(), strict=False)):
        top, width = y + 12 * place, BARS * rate / max(rates)
        shapes += [f'<rect x="{x}" y="{top}" width="{width:.0f}" height="10" fill="{colour}"/>']
        shapes += [text(x + width + 4, top + 9, f"{rate:g}", 'font-size="10"')]
    return shapes


def main() -> None:
    rows, columns = read_rows(), {"Prefill": LABELS, "Decode": LABELS + BARS + GAP}
    shapes = [text(x, TOP - 10, f"{name}, tokens a second", 'font-weight="bold"') for name, x in columns.items()]
    for place, (name, colour) in enumerate(ENGINES.items()):
        x = LABELS + 120 * place
        shapes += [f'<rect x="{x}" y="12" width="10" height="10" fill="{colour}"/>', text(x + 15, 21, name)]
    for place, (case, kernels, prefill, decode, *_) in enumerate(rows):
        y = TOP + ROW * place
        shapes += [text(12, y + 13, case), text(12, y + 27, kernels, 'fill="#666" font-size="10"')]
        shapes += bars(columns["Prefill"], y, prefill) + bars(columns["Decode"], y, decode)
    size = f'width="{LABELS + 2 * (BARS + GAP)}" height="{TOP + ROW * len(rows)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    (DOCS / "speed.svg").write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
