"""The command line. A command parses, calls and prints; torch is imported only once there is work for it."""

import io
import json
import re
import signal
import sys
from typing import Annotated

import typer

from autotune.cli import (
    bench,
    check,
    compare,
    doctor,
    export,
    lines,
    listing,
    missing,
    model,
    operations,
    renew,
    report,
    restore,
    run,
    verify,
)
from autotune.errors import AutotuneError, InputError, printable
from autotune.registry import OPERATIONS, TUNED_KERNELS
from autotune.store import runs
from autotune.version import __version__

app = typer.Typer(
    help="Tune Triton kernels on this GPU: search, check, time, and write a config that model code loads by itself.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help would double the start-up time
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in dict.fromkeys([*OPERATIONS, *TUNED_KERNELS]):
    app.command(name)(operations.command_of(name))
app.command("model")(model.model)
app.command("compare")(compare.compare)
app.command("bench")(bench.bench)
app.command("profile")(bench.profile)
app.command("check")(check.check)
app.command("export")(export.export)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(verify.verify)
app.command("list")(listing.list_configs)
for other in (missing.missing, renew.renew, restore.restore, report.report, doctor.doctor):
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


def _with_sizes_joined(words: list[str]) -> list[str]:
    """The engines' tuning scripts take `--batch-size 1 8 64`, which Typer cannot."""
    joined: list[str] = []
    for word in words:
        if word.isdigit() and len(joined) > 1 and re.fullmatch(r"--batch-sizes?", joined[-2]):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def _with_json_joined(words: list[str]) -> list[str]:
    """vLLM takes a JSON flag by its dotted keys too, as in `--speculative-config.method mtp`."""
    joined: list[str] = []
    members: dict[str, object] = {}
    rest = iter(words)
    for word in rest:
        if dotted := re.fullmatch(r"--speculative[-_]config\.([\w-]+)(?:=(.*))?", word):
            value = next(rest, "") if dotted[2] is None else dotted[2]
            members[dotted[1].replace("-", "_")] = (
                json.loads(value) if re.fullmatch(r"[1-9]\d{0,8}|true|false", value) else value
            )
        else:
            joined.append(word)
    return [*joined, "--speculative-config", json.dumps(members)] if members else joined


def main() -> None:
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # A caller may have us, and `run`'s program, ignore it.
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop is as good as Ctrl-C.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a path need not be text, nor a terminal UTF-8
    if sys.argv[1:2] != ["run"]:  # whose words are another program's
        ours, line = lines.cut_off(sys.argv[1:])
        sys.argv[1:] = [*_with_json_joined(_with_sizes_joined(ours)), *line]
    try:
        with runs.recording():
            app()
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # on a path that the user or the environment gave
        print(f"error: {printable(error, 1000)}. Check that path, and AUTOTUNE_HOME.", file=sys.stderr)
        sys.exit(2)
