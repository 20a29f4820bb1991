"""The `fnloop` command. Each subcommand imports what it needs, so `--help` does not load torch."""

import argparse
import json
import shutil
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Final

import attrs

import fnloop as fl
from fnloop._cli import comparison, display
from fnloop._debug.rehearsal.records import Replay, Size
from fnloop._terminal import printable

_SIZES: Final = {
    "iterations": "the most iterations in an epoch",
    "epochs": "the most epochs in a run",
    "batches": "the most batches in an evaluation",
    "runs": "end the script after this many runs",
}
_PARTS_SHOWN: Final = 30


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.command(options)
    except KeyboardInterrupt:
        print("fnloop: interrupted.", file=sys.stderr)
        return 130
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        print(f"fnloop: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fnloop", description="Prove that a script resumes, and look into runs."
    )
    parser.add_argument("--version", action="version", version=f"fnloop {version('fnloop')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "Find out whether a script resumes exactly."
    rehearse = commands.add_parser(
        "rehearse",
        help=about,
        description=f"{about} It is run in a short form: unbroken, and cut and resumed.",
        epilog="Exit status: 0 if it resumes exactly; 1 if not, or if it failed; 3 if two unbroken "
        "runs differ.",
        allow_abbrev=False,
    )
    for name, default in attrs.asdict(Size()).items():
        text = f"{_SIZES[name]}; default: {default}"
        rehearse.add_argument(f"--{name}", type=int, default=default, metavar="N", help=text)
    _add_the_script(rehearse)
    rehearse.set_defaults(command=_rehearse)

    about = "Run a script again up to one step, changing none of its files."
    statuses = "Exit status: 0 if it got there as the run did; 1 if not; 2 if a path is wrong."
    replay = commands.add_parser(
        "replay", help=about, description=about, epilog=statuses, allow_abbrev=False
    )
    step = replay.add_mutually_exclusive_group(required=True)
    text = "the iteration; where recover skipped a batch there, it takes that batch"
    step.add_argument("--to", type=int, metavar="N", help=text)
    step.add_argument(
        "--batch", type=int, metavar="N", help="a batch's number, as in a rollback's warning"
    )
    replay.add_argument("--pdb", action="store_true", help="stop in the step")
    replay.add_argument("--blame", action="store_true", help="list the batch's rows by their loss")
    replay.add_argument(
        "--out", metavar="FILE", help="write the checkpoint from just before the step"
    )
    _add_the_script(replay)
    replay.set_defaults(command=_replay)

    about = "Show a table of runs: status, progress, metrics, and the settings that differ."
    statuses = (
        "Exit status: 0 if all are runs, 1 if one is damaged or no run, 2 if a path is wrong."
    )
    compare = commands.add_parser("compare", help=about, description=about, epilog=statuses)
    compare.add_argument("--json", action="store_true", help="print JSON")
    compare.add_argument("--plot", metavar="FILE", help="also draw the curves, as in curves.png")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a folder or URL")
    compare.set_defaults(command=_compare)

    about = "Show what became of a run, or what is in a file, and whether it is intact."
    statuses = "Exit status: 0 if all files are intact, 1 if not, 2 if none can be read."
    inspect = commands.add_parser("inspect", help=about, description=about, epilog=statuses)
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("path", help="a file, folder or URL")
    inspect.set_defaults(command=_inspect)

    about = "Compare two checkpoints, or two folders with fingerprints."
    statuses = "Exit status: 0 if they are equal, 1 if not, 2 if one cannot be read."
    diff = commands.add_parser("diff", help=about, description=about, epilog=statuses)
    diff.add_argument("a")
    diff.add_argument("b")
    diff.set_defaults(command=_diff)

    about = "Write one object's weights as a safetensors file, or as a folder for from_pretrained."
    export = commands.add_parser("export", help=about, description=about)
    export.add_argument("--key", help="the object's key; default: the only one, or model")
    export.add_argument("--best", action="store_true", help="take the folder's best file")
    export.add_argument("--force", action="store_true", help="replace files that exist")
    export.add_argument("file", help="a checkpoint, or a folder for its newest")
    export.add_argument("out", metavar="OUT", help="a name that ends in .safetensors, or a folder")
    export.set_defaults(command=_export)
    return parser


def _add_the_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="run under torchrun, on N ranks")
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, default=[], help="the script's own")


def _end_the_script_on_signals() -> None:
    for name in ("SIGTERM", "SIGHUP"):  # These too must end the script and remove the files.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)


def _replay(options: argparse.Namespace) -> int:
    from fnloop._debug.replay.command import replay

    number = options.batch if options.to is None else options.to
    if number < 1:
        raise ValueError(f"Iterations and batches count from 1, got {number}.")
    target = Replay(number, options.to is None, options.pdb, options.blame, bool(options.out))
    _end_the_script_on_signals()
    command = [options.script, *options.args]
    status, report = replay(
        command, target, options.out, module=options.module, nproc=options.nproc
    )
    print(f"\n{report}")
    return status


def _compare(options: argparse.Namespace) -> int:
    rows = fl.compare_runs(*options.runs)
    print(
        _json(rows)
        if options.json
        else comparison.text(rows, shutil.get_terminal_size((100, 24)).columns)
    )
    if options.plot:
        comparison.plot(rows, options.runs, options.plot)
    return int(not all(row["progress"] for row in rows))


def _json(value: object) -> str:
    from fnloop._checkpoint.record.contents import for_json

    return json.dumps(for_json(value), indent=2)


def _export(options: argparse.Namespace) -> int:
    fl.export_checkpoint(
        options.file, options.out, options.key, force=options.force, best=options.best
    )
    is_a_run = any(Path(options.file).glob("*iteration-*.pt"))
    source = f", from the folder's {'best' if options.best else 'newest'} checkpoint" * is_a_run
    print(f"Wrote {printable(options.out)}{source}.")
    return 0


def _rehearse(options: argparse.Namespace) -> int:
    from fnloop._debug.rehearsal.processes import rehearse

    _end_the_script_on_signals()
    settings = {name: getattr(options, name) for name in (*_SIZES, "module", "nproc")}
    result = rehearse(options.script, *options.args, **settings)
    print(f"\n{result}", end="")
    return result.status


def _inspect(options: argparse.Namespace) -> int:
    found: dict[str, Any] = {**fl.inspect_checkpoints(options.path)}
    print(_json(found) if options.json else display.text(found))
    problems = [file["problem"] for file in found["files"] if file["problem"]]
    for problem in problems:
        print(f"fnloop: {printable(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _diff(options: argparse.Namespace) -> int:
    from fnloop._debug.fingerprints.files import last_iteration, ranks_in

    if ranks_in(Path(options.a)) and ranks_in(Path(options.b)):
        if difference := fl.first_difference(options.a, options.b):
            lines = [
                f"The runs first differ at iteration {difference.iteration}",
                *difference.parts,
            ]
            lines[0] += f", on rank {difference.rank}, in:"
        else:
            a, b = (last_iteration(Path(each)) for each in (options.a, options.b))
            ends = f" The first has reached iteration {a}, and the second {b}." * (a != b)
            lines = [f"The runs agree in every iteration that both recorded.{ends}"]
    else:
        found = fl.diff_checkpoints(options.a, options.b)
        lines = ["The checkpoints differ in:" if found else "The checkpoints are equal."]
        lines += [f"{name}: {how}" for name, how in found.items()]
    headline, *parts = lines
    more = [f"and {len(parts) - _PARTS_SHOWN} more"] if len(parts) > _PARTS_SHOWN else []
    print(headline, *map(printable, parts[:_PARTS_SHOWN]), *more, sep="\n  ")
    return 1 if parts else 0
