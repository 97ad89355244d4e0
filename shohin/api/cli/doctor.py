"""`shohin doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from shohin.api.cli.terminal import show
from shohin.api.escapes import one_line
from shohin.errors import BackendError, SettingsError

if TYPE_CHECKING:
    from shohin.kernels.backend import Backend
    from shohin.kernels.formats import Format

Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend", help="Check this back end, which must be there. May be repeated. Default: all."
    ),
]
Formats = Annotated[
    list[str] | None,
    typer.Option("--format", help="Check this weight format, such as q1_0. May be repeated. Default: all."),
]


def doctor(backends: Backends = None, formats: Formats = None) -> None:
    """List the back ends, and check each one's results against the reference for every weight format."""
    from shohin.kernels.formats import FORMATS
    from shohin.kernels.registry import BACKEND_NAMES, open_unchecked

    for name in formats or ():
        if name.upper() not in FORMATS:
            raise SettingsError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    forms = [FORMATS[name.upper()] for name in formats or FORMATS]
    hybrid_form = forms[0] if formats else FORMATS["Q2_0_G128"]  # what Bonsai 2's short names fetch

    passed: list[bool] = []
    for name in backends or [name for name in BACKEND_NAMES if name not in ("auto", "reference")]:
        try:
            backend = open_unchecked(name, notify=lambda line: _show_line(f"  {line}"))
        except BackendError as error:
            if backends:
                raise
            _show_line(f"{name}: unavailable: {error}")
            continue
        _show_line(f"{backend.name}: {backend.description}; {backend.free_memory() / 2**30:,.1f} GiB free")
        passed += [_check(backend, form) for form in forms]
        passed.append(_check(backend, hybrid_form, hybrid=True))
    if not all(passed):
        raise typer.Exit(1)


def _check(backend: "Backend", form: "Format", *, hybrid: bool = False) -> bool:
    from shohin.kernels.probe import probe

    name = "hybrids" if hybrid else form.name
    try:
        _show_line(f"  {name:<11} ok, relative error {probe(backend, form, hybrid=hybrid):.1e}")
    except BackendError as error:
        _show_line(f"  {name:<11} FAILED: {error}")
        return False
    return True


def _show_line(line: str) -> None:
    show(one_line(line) + "\n")
