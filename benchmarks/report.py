"""Turns the JSON of compare.py into a Markdown table, printed, and a bar chart.

report.py results.json --chart chart.svg
"""

import argparse
import json
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

Results = dict[str, dict[str, dict]]

COLOURS = {"eager": "#b0b7c0", "inductor": "#e69f00", "inductor-tuned": "#a86b00", "primfuse": "#0072b2"}
LABEL_WIDTH, FULL_WIDTH, BAR, GAP, TOP = 170, 520, 7, 8, 48


def shares(results: Results) -> tuple[list[str], dict[str, list[float]]]:
    """The back ends, and each one's share of the floor on each large workload, with the geometric means last."""
    large = {name: rows for name, rows in results.items() if rows["eager"]["family"] != "latency"}
    backends = [backend for backend in COLOURS if all(backend in rows for rows in large.values())]
    table = {name: [rows[backend]["of_floor"] for backend in backends] for name, rows in large.items()}
    table["geometric mean"] = [statistics.geometric_mean(column) for column in zip(*table.values(), strict=True)]
    return backends, table


def markdown(backends: list[str], table: dict[str, list[float]]) -> str:
    lines = [["Workload", *backends], ["---", *("---:" for _ in backends)]]
    lines += [[name, *(f"{share:.0%}" for share in row)] for name, row in table.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(backends: list[str], table: dict[str, list[float]]) -> str:
    row_height = BAR * len(backends) + GAP
    bottom = TOP + row_height * len(table)
    scale = FULL_WIDTH / max(1.0, *(max(row) for row in table.values()))
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for position, backend in enumerate(backends):
        x = LABEL_WIDTH + 120 * position
        shapes.append(f'<rect x="{x}" y="10" width="10" height="10" fill="{COLOURS[backend]}"/>')
        shapes.append(f'<text x="{x + 14}" y="19">{backend}</text>')
    for share in (0, 0.25, 0.5, 0.75, 1):
        x = round(LABEL_WIDTH + share * scale)
        shapes.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        shapes.append(f'<text x="{x}" y="{TOP - 8}" text-anchor="middle">{share:.0%}</text>')
    for line, (name, row) in enumerate(table.items()):
        top = TOP + line * row_height
        middle = top + (row_height - GAP) // 2 + 4
        shapes.append(f'<text x="{LABEL_WIDTH - 8}" y="{middle}" text-anchor="end">{escape(name)}</text>')
        for position, (backend, share) in enumerate(zip(backends, row, strict=True)):
            size = f'width="{share * scale:.0f}" height="{BAR - 1}"'
            shapes.append(f'<rect x="{LABEL_WIDTH}" y="{top + position * BAR}" {size} fill="{COLOURS[backend]}"/>')
    middle = LABEL_WIDTH + FULL_WIDTH // 2
    shapes.append(f'<text x="{middle}" y="{bottom + 16}" text-anchor="middle">share of the bandwidth floor</text>')
    size = f'width="{LABEL_WIDTH + FULL_WIDTH + 24}" height="{bottom + 26}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([header, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    backends, table = shares(json.loads(options.results.read_text()))
    print(markdown(backends, table))
    if options.chart:
        options.chart.write_text(chart(backends, table))


if __name__ == "__main__":
    main()
