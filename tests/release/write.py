"""Writes the fixtures of a release, with that release's code.

Unpack the release in some folder, and run this in the repository's root:

    PYTHONPATH=<that folder>:tests python -P -m release.write <the release's name>

`-P` keeps the working tree's fnloop off the path. The tests find the new file in `fixtures/` by
themselves. Never write an earlier release's fixtures with later code.

A release's fixtures are folders in one archive, as random states and curves repeat a lot. Each has
an `expected.json`, with what the release itself made of the other files.
"""

import contextlib
import io
import json
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

from distributed.cluster import Cluster
from release import jobs, later_jobs, values
from release.stored import FIXTURES

import fnloop as fl


def alone(function, *arguments):
    return [function(*arguments)]


def begin(folder, name, on_each_rank):
    """Leave a suspended run in the folder. The result is what its resumption must give.

    From format 3 on, the journal is restored too. Earlier fixtures have only its later part.
    """
    with tempfile.TemporaryDirectory() as other:
        wholes = on_each_rank(jobs.run, name, Path(other))
    for whole, first in zip(wholes, on_each_rank(jobs.run, name, folder, True), strict=True):
        *so_far, ending = first["journal"]
        assert ending[0] == "SUSPENDED"
        assert whole["journal"][: len(so_far)] == so_far
    if name == "failed":  # Its sinks then hold records from after the checkpoint.
        with contextlib.suppress(ZeroDivisionError):
            jobs.run(name, folder, fail=True)
    return wholes


def names(folder):
    return {
        "places": {name: getattr(sink, "place", ()) for name, sink in values.all_sinks().items()},
        "printed": {name: repr(each) for name, each in values.filters_and_triggers().items()},
    }


def fold(folder, held):
    return [*values.keep_values(folder, held, epochs=1)]


def result(folder, on_each_rank):
    on_each_rank(later_jobs.continued, folder, True)
    return on_each_rank(later_jobs.continued, folder)


def fingerprints(folder, on_each_rank):
    return len(on_each_rank(later_jobs.fingerprinted, folder))


def fill(root):
    def write(name, make, *arguments):
        (root / name).mkdir()
        expected = make(root / name, *arguments)
        (root / name / "expected.json").write_text(json.dumps(expected))

    write("names", names)
    write("fold", fold, values.in_a_fold())
    write("core", fold, values.in_the_core())
    for name in jobs.ALONE | later_jobs.ALONE:
        write(name, begin, name, alone)
    write("result", result, alone)
    write("fingerprints", fingerprints, alone)
    with contextlib.closing(Cluster(2, seconds=300)) as two:
        for name in jobs.ON_TWO_RANKS | later_jobs.ON_TWO_RANKS:
            write(name, begin, name, two)
        write("ddp-result", result, two)
        write("ddp-fingerprints", fingerprints, two)


def main(release):
    warnings.simplefilter("error", fl.LoopWarning)
    print(f"Writing with the fnloop in {Path(fl.__file__).parent}")
    with tempfile.TemporaryDirectory() as root:
        fill(Path(root))
        with tarfile.open(FIXTURES / f"{release}.tar.xz", "x:xz") as archive:
            for path in sorted(path for path in Path(root).rglob("*") if path.is_file()):
                member = tarfile.TarInfo(path.relative_to(root).as_posix())
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main(*sys.argv[1:])
