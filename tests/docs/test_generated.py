import pkgutil
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shohin.api.cli.config import KINDS
from tests.docs import chart, options
from tests.docs.generate import generated


def test_the_generated_files_are_current():
    for path, text in generated().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m tests.docs.generate`"


def test_every_setting_of_the_commands_has_its_table():
    names = options.TABLE.findall(options.PAGE.read_text(encoding="utf-8"))
    assert set(KINDS) <= set(map(pkgutil.resolve_name, names))


def test_a_row_has_what_its_type_says():
    class Pot(msgspec.Struct):
        glaze: Annotated[Literal["blue", "red"], Meta(description="Its colour.")]
        depth: Annotated[float, Meta(gt=0, le=1200, description="In mm.")] = 80.0
        holes: Annotated[Annotated[int, Meta(ge=0)] | None, Meta(description="Drains. Default: two.")] = None

    assert options.table_of(Pot).splitlines()[2:] == [
        "| `glaze` | `blue`, `red` | required | Its colour. |",
        "| `depth` | over 0 to 1,200 | 80 | In mm. |",
        "| `holes` | 0 and up | two | Drains. |",
    ]


def test_the_chart_takes_only_the_races_of_the_first_table():
    page = "Text\n\n| Model | Decode | MB |\n|---|---|---|\n| Oak | **2.0x** 1,200, 600 | 5 |\n\n| Elm |\n"
    assert chart.read_races(page) == {"Oak": {"Decode": ("2.0", "1,200", "600")}}
