"""Draws the two loss curves and the gradient error."""

from pathlib import Path

from ddpmigrate.verify.checks.training import GRADIENT_LIMIT
from ddpmigrate.verify.settings import UsageError
from ddpmigrate.verify.verdict import Verdict

SMALLEST_SHOWN = 1e-10  # a logarithmic axis has no place for an error of exactly 0


def plot(verdict: Verdict, path: Path) -> None:
    """Writes a picture, in the format that the file's suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("--plot needs matplotlib: install ddpmigrate[plot]") from error

    def series(name: str) -> list[float]:
        return [float("nan") if getattr(step, name) is None else getattr(step, name) for step in verdict.steps]

    numbers = series("number")
    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, errors = figure.subplots(2, sharex=True)
    losses.plot(numbers, series("old_loss"), "o-", label="OLD")
    losses.plot(numbers, series("new_loss"), "x--", label="NEW")
    losses.set(title=f"ddpmigrate verify: {verdict.outcome}", ylabel="loss")
    errors.plot(numbers, [max(error, SMALLEST_SHOWN) for error in series("gradient_error")], "o-", label="worst tensor")
    errors.axhline(GRADIENT_LIMIT, color="red", linestyle=":", label="limit")
    errors.set(xlabel="optimizer step", ylabel="relative gradient error", yscale="log")
    losses.legend()
    errors.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write the plot to {path}: {error}") from error
