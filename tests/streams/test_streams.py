"""Grain, litdata and MosaicML Streaming resume through their own state."""

from collections import Counter
from functools import partial

import pytest
from data import resuming
from streams.libraries import LIBRARIES, Rows, grain_dataset, write

import fnloop as fl

each_library = pytest.mark.parametrize("library", LIBRARIES)
# Each of Grain's workers is a new interpreter, for each pass.
CASES = [
    pytest.param(name, workers, marks=[pytest.mark.slow] * (workers and "Grain" in name))
    for name in LIBRARIES
    for workers in (0, 2)
]
each_case = pytest.mark.parametrize(("library", "workers"), CASES)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write(tmp_path_factory.mktemp("small"), range(64))


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    return write(tmp_path_factory.mktemp("uneven"), range(63))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large"), range(1000))


@each_case
def test_it_resumes_as_the_unbroken_run_went_on(tmp_path, uneven, library, workers):
    make = partial(LIBRARIES[library], uneven, workers)
    seen = resuming.assert_resumes(tmp_path, make, 16)
    data = make()
    by_hand = [[*map(int, b["n"] if type(b) is dict else b)] for _ in range(3) for b in data]
    assert seen == by_hand


@each_case
def test_passes_that_end_early_and_rollbacks(tmp_path, small, library, workers):
    resuming.assert_leaves_passes_and_rolls_back(
        tmp_path, partial(LIBRARIES[library], small, workers)
    )


@each_case
def test_it_loads_nothing_that_it_skips(tmp_path, large, library, workers):
    resuming.assert_loads_little(tmp_path, partial(LIBRARIES[library], large, workers), 200, 30)


def on_two_ranks(folder, small, library):
    return resuming.assert_resumes(folder, partial(LIBRARIES[library], small, 0), 8)


@each_library
def test_on_two_ranks_each_has_its_own_share(two, tmp_path, small, library):
    shares = two(on_two_ranks, tmp_path, small, library)
    assert sorted(n for share in shares for rows in share[:8] for n in rows) == [*range(64)]


def test_an_iterator_of_grains(tmp_path, small):
    for name, make in {
        "iterator": lambda: iter(grain_dataset(small, 0)),
        "cycled": lambda: fl.cycle(grain_dataset(small, 0)),
    }.items():
        whole = resuming.attempt(tmp_path / f"whole {name}", make, iterations=12)
        cuts = resuming.STEP(fl.at(3, 7))
        assert resuming.cut_at(tmp_path / name, make, cuts, iterations=12) == whole


def test_a_weighted_mixture(tmp_path, small, large):
    import grain

    def make():
        sources = [grain.MapDataset.source(Rows(each)).shuffle(seed=0) for each in (small, large)]
        web, books = sources[0].map(lambda n: -1 - n).repeat(), sources[1].repeat()
        return grain.MapDataset.mix([web, books], weights=[0.75, 0.25]).batch(4).to_iter_dataset()

    whole = resuming.attempt(tmp_path / "whole", make, iterations=40)
    assert (
        resuming.cut_at(tmp_path / "cut", make, resuming.STEP(fl.at(7, 30)), iterations=40) == whole
    )
    assert Counter(n < 0 for rows, _ in whole for n in rows) == {True: 120, False: 40}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_weighted_mixture_of_litdatas(tmp_path, small, large, workers):
    import litdata

    def make():
        parts = [
            litdata.StreamingDataset(str(each / "lit"), shuffle=True) for each in (large, small)
        ]
        mixture = litdata.CombinedStreamingDataset(
            parts, weights=(0.7, 0.3), iterate_over_all=False
        )
        return litdata.StreamingDataLoader(mixture, batch_size=4, num_workers=workers)

    whole = resuming.attempt(tmp_path / "whole", make, iterations=70)
    cuts = resuming.STEP(fl.at(3, 7, 60, 65))
    assert resuming.cut_at(tmp_path / "cut", make, cuts, iterations=70) == whole


@pytest.mark.parametrize("library", ["litdata", "MosaicML's loader"])
def test_a_second_shuffle_buffer_is_refused(small, library):
    with pytest.raises(TypeError, match="shuffles and resumes by itself"):
        fl.shuffled(LIBRARIES[library](small, 0).dataset, 8)
