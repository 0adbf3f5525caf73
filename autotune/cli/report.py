"""`autotune report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.errors import AutotuneError, InputError
from autotune.store import folders, profiles
from autotune.store.files import replacing, user_path, why_unwritable


def report(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", help="Trial tables, profiles, or their folders.  [default: all yours]"),
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("report.html"),
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write every trial here.")] = None,
) -> None:
    """Write one self-contained HTML page of plots for your runs."""
    out, csv = user_path(out), csv and user_path(csv)
    for flag, path in (("--out", out), ("--csv", csv)):
        if path is not None:
            is_data = path.suffix in (".parquet", ".json", ".journal") or (flag == "--csv" and path == out)
            cause = "it is a folder" if path.is_dir() else "that would replace other data" if is_data else None
            if cause := cause or why_unwritable(path.parent):
                raise InputError(f"Cannot write {path}: {cause}. Give {flag} another file's name.")

    from autotune.analysis import comparisons
    from autotune.analysis import report as writing
    from autotune.analysis.trials import load_trials

    drawn = list(profiles.files_in(map(user_path, paths or [profiles.folder()])))
    trials = load_trials([each for each in paths if not profiles.is_profile(each)] if paths else None)
    compared = comparisons.files_in(map(user_path, paths or [folders.home()]))
    if trials.empty and not (drawn or compared):
        where = ", ".join(map(str, paths or [folders.home()]))
        raise InputError(f"There are no trials in {where}. Tune something first, such as `autotune moe`.")
    try:
        with replacing(out) as draft:
            draft.write_text(writing.page(trials, drawn, compared), encoding="utf-8", errors="backslashreplace")
        print(f"Report: {out}")
        if csv is not None:
            with replacing(csv) as draft:
                writing.write_csv(trials, draft)
            print(f"Trials: {csv}")
    except OSError as error:
        raise AutotuneError(f"The report could not be written: {error.strerror}.") from None
