"""Write the parts of the docs that are made from something else: `python -m tests.docs.generate`."""

from tests.docs import chart, options


def generated():
    """Each file, and what it should hold."""
    return {
        options.PAGE: options.with_current_tables(options.PAGE.read_text(encoding="utf-8")),
        chart.CHART: chart.draw(chart.read_races(chart.FIGURES.read_text(encoding="utf-8"))),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8", newline="\n")
