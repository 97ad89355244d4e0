"""`shohin tune`."""

from shohin.api.cli.terminal import say, show_table
from shohin.errors import BackendError


def tune() -> None:
    """Time the CPU's kernel shapes and thread counts, and keep the fastest. No answer changes."""
    from shohin.api.cli.progress import show_progress
    from shohin.kernels.cpu import trials
    from shohin.kernels.cpu.isa import choose_isa
    from shohin.kernels.cpu.tuning import tuning_path, write_tuning

    isa = choose_isa()
    with show_progress(say) as progress:
        tuning, results = trials.tune(isa, progress)
    kept = {*tuning.winners, f"threads={tuning.threads}"}
    rows = {"speed over the default's, with tokens": "".join(f"{count:>7}" for count in trials.STEPS)}
    for name, gains in results:
        rows[name] = "".join(f"{gain:>7.2f}" for gain in gains) + "  kept" * (name in kept)
    show_table(rows)
    try:
        write_tuning(isa, tuning)
    except OSError as error:
        raise BackendError(f"cannot write {tuning_path(isa)}: {error.strerror}") from None
    say(f"Saved to {tuning_path(isa)}. Delete it to go back to the defaults.")
