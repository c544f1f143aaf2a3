"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from ddpmigrate.errors import Refusal, internal_error

app = typer.Typer(
    help="Move PyTorch projects from DataParallel and apex to DDP and native AMP, and check that they train the same.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class ReportFormat(str, Enum):
    text = "text"
    json = "json"
    sarif = "sarif"
    github = "github"


class VerdictFormat(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"


class DeviceKind(str, Enum):
    cpu = "cpu"
    cuda = "cuda"


Paths = Annotated[list[Path] | None, Argument(metavar="PATH", help="Files or folders; - is standard input.")]
Select = Annotated[list[str] | None, Option(metavar="CODES", help="Only these codes or prefixes, comma-separated.")]
Ignore = Annotated[list[str] | None, Option(metavar="CODES", help="Not these codes or prefixes.")]
Exclude = Annotated[list[str] | None, Option(metavar="PATTERNS", help="Leave out paths, written as in .gitignore.")]
TargetTorch = Annotated[
    str | None, Option(metavar="X.Y", help="The oldest torch to run on. Default: from the project's requirements.")
]
SyncBn = Annotated[bool | None, Option("--sync-bn/--no-sync-bn", help="Convert BatchNorm to SyncBatchNorm.")]
Partial = Annotated[bool, Option("--partial", help="Edit blocked programs too, and mark what is left with a TODO.")]
ExitZero = Annotated[bool, Option("--exit-zero", help="Exit 0 whatever is found.")]
StdinFilename = Annotated[Path | None, Option(metavar="FILE", help="The name of the file on standard input.")]
Format = Annotated[ReportFormat, Option(help="How findings are printed.")]

WorldSize = Annotated[int, Option(metavar="N", help="The number of ranks to verify with.")]
Python = Annotated[str | None, Option(metavar="EXE", help="The interpreter that has torch and all the scripts need.")]
Device = Annotated[DeviceKind, Option(help="Verify on pretend GPUs (cpu) or real ones (cuda).")]
TinyModel = Annotated[bool, Option("--tiny-model", help="Verify with a small model of the same shapes.")]
Model = Annotated[str | None, Option(metavar="MODULE:FACTORY", help="Verify with this model instead.")]
Setup = Annotated[Path | None, Option(metavar="FILE", help="Python run before each script, to stand in for data.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="The time limit for each run.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("ddpmigrate", version("ddpmigrate"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    pass


@app.command()
def diff(
    paths: Paths = None,
    partial: Partial = False,
    sync_bn: SyncBn = None,
    target_torch: TargetTorch = None,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    exit_zero: ExitZero = False,
    stdin_filename: StdinFilename = None,
) -> None:
    """Print the migration as a patch, and change nothing."""
    from ddpmigrate import commands
    from ddpmigrate.project import Flags

    flags = Flags(select, ignore, exclude, target_torch, sync_bn, partial)
    _exit(commands.diff(commands.Request(paths or [], flags, stdin_filename)), exit_zero)


@app.command()
def rewrite(
    context: typer.Context,
    paths: Paths = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write a migrated copy to this new folder.")] = None,
    partial: Partial = False,
    sync_bn: SyncBn = None,
    target_torch: TargetTorch = None,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    exit_zero: ExitZero = False,
    stdin_filename: StdinFilename = None,
    format: Format = ReportFormat.text,
    verify: Annotated[bool, Option("--verify", help="Write only what verifies. Script arguments follow --.")] = False,
    world_size: WorldSize = 2,
    python: Python = None,
    device: Device = DeviceKind.cpu,
    tiny_model: TinyModel = False,
    model: Model = None,
    setup: Setup = None,
    timeout: Timeout = None,
) -> None:
    """Migrate the programs at PATH, in place."""
    from ddpmigrate import commands
    from ddpmigrate.project import Flags

    settings = None
    if verify:
        from ddpmigrate.verify import Settings

        if partial:
            raise Refusal("--verify and --partial do not go together: a partial migration is known to be incomplete")
        settings = Settings(context.obj, world_size, python, device.value, tiny_model, model, setup, timeout)
    elif any((world_size != 2, python, device != DeviceKind.cpu, tiny_model, model, setup, timeout)):
        raise Refusal("--world-size, --python, --device, --tiny-model, --model, --setup and --timeout need --verify")
    flags = Flags(select, ignore, exclude, target_torch, sync_bn, partial)
    _exit(
        commands.rewrite(commands.Request(paths or [], flags, stdin_filename, format.value), out, settings), exit_zero
    )


@app.command()
def verify(
    context: typer.Context,
    old: Annotated[Path, Argument(metavar="OLD", help="The entry script before the migration.")],
    new: Annotated[Path | None, Argument(metavar="NEW", help="After it. Default: our own rewrite of OLD.")] = None,
    world_size: WorldSize = 2,
    python: Python = None,
    device: Device = DeviceKind.cpu,
    tiny_model: TinyModel = False,
    model: Model = None,
    setup: Setup = None,
    timeout: Timeout = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the losses and the gradient error.")] = None,
    format: Annotated[VerdictFormat, Option(help="How the verdict is printed.")] = VerdictFormat.text,
) -> None:
    """Run the old and the new script, and compare their training.

    Arguments for the scripts follow --. Exits 0 if they train the same, 1 if not, and 3 if nothing could be compared.
    """
    from ddpmigrate import trial
    from ddpmigrate.verify import Settings

    settings = Settings(context.obj, world_size, python, device.value, tiny_model, model, setup, timeout)
    _exit(trial.verify(old, new, settings, format.value, plot))


@app.command()
def check(
    paths: Paths = None,
    sync_bn: SyncBn = None,
    target_torch: TargetTorch = None,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    exit_zero: ExitZero = False,
    stdin_filename: StdinFilename = None,
    format: Format = ReportFormat.text,
) -> None:
    """List what is to migrate or repair, and change nothing."""
    from ddpmigrate import commands
    from ddpmigrate.project import Flags

    flags = Flags(select, ignore, exclude, target_torch, sync_bn)
    _exit(commands.check(commands.Request(paths or [], flags, stdin_filename, format.value)), exit_zero)


def _complete_code(incomplete: str) -> list[str]:
    from ddpmigrate.codes import CODES

    return [code for code in CODES if code.startswith(incomplete)]


@app.command()
def explain(
    code: Annotated[str | None, Argument(metavar="CODE", autocompletion=_complete_code, help="Or its name.")] = None,
    everything: Annotated[bool, Option("--all", help="Explain every code.")] = False,
) -> None:
    """Say why a finding matters. Without CODE, list the codes."""
    from ddpmigrate.report import rules
    from ddpmigrate.report.terminal import show_markdown

    if code:
        show_markdown(rules.explain(rules.find_code(code)))
    else:
        show_markdown(rules.rules_page() if everything else rules.code_table())


def main(argv: Sequence[str] | None = None) -> None:
    own, script_args = _split_script_arguments(list(sys.argv[1:] if argv is None else argv))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Unwind as for Ctrl-C, so that a half-done rewrite is undone and scratch folders go.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    _put_own_codemods_first()
    gc.set_threshold(100_000)  # what the imports make is here to stay
    try:
        app(own, prog_name="ddpmigrate", obj=script_args)
    except (Refusal, OSError) as error:
        _fail(str(error), error)
    except Exception as error:
        paths = ", ".join(word for word in own[1:] if os.path.exists(word)) or "ddpmigrate"
        _fail(internal_error(f"{paths}: {type(error).__name__}: {error}"), error)


def _split_script_arguments(argv: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """The parser would drop `--`, and take the scripts' first argument for NEW."""
    cut = argv.index("--") if "--" in argv else len(argv)
    if argv[:1] == ["verify"] or "--verify" in argv[:cut]:
        return argv[:cut], tuple(argv[cut + 1 :])
    return argv, ()


def _put_own_codemods_first() -> None:
    """The user may have a package of that name. Ours is inside this package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = str(package / "_engine" if (package / "_engine").is_dir() else package.parent)
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


def _exit(status: int, exit_zero: bool = False) -> NoReturn:
    raise typer.Exit(0 if exit_zero else status)


def _fail(message: str, error: Exception) -> NoReturn:
    if os.environ.get("DDPMIGRATE_TRACEBACK"):
        sys.excepthook(type(error), error, error.__traceback__)
    print(f"ddpmigrate: {message}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # Python would try once more as it ends, and exit 120
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(2)
