"""The command line. A command parses, calls and prints; torch is imported only once there is work for it."""

import signal
import sys
from typing import Annotated

import typer

from autotune import __version__
from autotune.cli import attention, doctor, listing, missing, model, moe, report, verify
from autotune.errors import AutotuneError, InputError

app = typer.Typer(
    help="Tune Triton kernels on this GPU: search, check, time, and write a config that model code loads by itself.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help would double the start-up time
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (moe.moe, attention.decode, attention.mla, attention.varlen, model.model, verify.verify):
    app.command()(command)
app.command("list")(listing.list_configs)
for other in (missing.missing, report.report, doctor.doctor):
    app.command()(other)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is as good as Ctrl-C
    try:
        app()
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
