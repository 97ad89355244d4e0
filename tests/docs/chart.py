"""The README's chart, drawn from the first table of docs/figures.md."""

import re
from html import escape
from itertools import dropwhile, takewhile

from tests.docs.pages import ROOT

FIGURES, CHART = ROOT / "docs/figures.md", ROOT / "docs/speed.svg"
RACE = re.compile(r"\*\*([\d.]+)x\*\* ([\d.,]+), ([\d.,]+)")  # the ratio, our rate and the peer's
MARGIN, NAMES, PANEL, LONGEST_BAR, TOP, ROW, BAR = 20, 150, 230, 140, 92, 52, 17

STYLE = """<style>
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --ours: #2b7a4b; --theirs: #b6bec7 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --ours: #4fb477; --theirs: #4a535e }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
.title { font-size: 16px; font-weight: 600 } .bold { font-weight: 600 } .faint { fill: var(--faint) }
.paper { fill: var(--paper) } .ours { fill: var(--ours) } .theirs { fill: var(--theirs) }
</style>"""


def read_races(page):
    """By model and then by kind of work."""
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), page.splitlines()))
    (_, *works), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        model: {
            work: race.groups()
            for work, cell in zip(works, cells, strict=True)
            if (race := RACE.fullmatch(cell))
        }
        for model, *cells in rows
    }


def draw(races):
    """All the bars have one scale, on which the peer's is 1."""
    works = list(next(iter(races.values())))
    unit = LONGEST_BAR / max(float(ratio) for row in races.values() for ratio, _, _ in row.values())
    width, height = MARGIN + NAMES + PANEL * len(works), TOP + ROW * len(races)
    lefts = {work: MARGIN + NAMES + PANEL * column for column, work in enumerate(works)}
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
        STYLE,
        _box(0, 0, width, height, "paper"),
        _text(MARGIN, 32, "Speed against llama.cpp, on two Zen 5 cores", "title"),
        _text(MARGIN, 52, "Each pair runs the same file. The grey numbers are tokens a second.", "faint"),
    ]
    for x, name, style in (width - 200, "Shohin", "ours"), (width - 115, "llama.cpp", "theirs"):
        parts += [_box(x, 21, 12, 12, style), _text(x + 18, 32, name)]
    parts += [_text(x, TOP - 10, work, "bold") for work, x in lefts.items()]
    for row, (model, results) in enumerate(races.items()):
        y = TOP + ROW * row
        name, _, detail = model.partition(", ")
        parts += [_text(MARGIN, y + 13, name), _text(MARGIN, y + BAR + 15, detail, "faint")]
        for work, (ratio, ours, theirs) in results.items():
            x, length = lefts[work], unit * float(ratio)
            parts += [
                _box(x, y, length, BAR, "ours"),
                _text(x + length + 6, y + 13, f"{ratio}×", "bold"),
                _text(x + length + 20 + 8 * len(ratio), y + 13, ours, "faint"),
                _box(x, y + BAR + 2, unit, BAR, "theirs"),
                _text(x + unit + 6, y + BAR + 15, theirs, "faint"),
            ]
    return "\n".join([*parts, "</svg>\n"])


def _box(x, y, width, height, style):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" rx="2" class="{style}"/>'


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" class="{style}">{escape(words, quote=False)}</text>'
