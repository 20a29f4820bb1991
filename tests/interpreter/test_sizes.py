import pytest
import torch
from kit import STEP, echo, nothing, record, run

import fnloop as fl
from fnloop import Events, Group, every


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (7, 1),
        (torch.zeros(4, 2), 4),
        ({"x": torch.zeros(4, 2), "rest": [torch.zeros(4), "text"]}, 4),
        (Group([torch.zeros(2), torch.zeros(3)]), 5),
    ],
)
def test_the_default_size(batch, size):
    assert run([batch, batch], fl.count_samples()).samples == 2 * size


def test_an_ambiguous_size_is_an_error_only_if_it_is_needed():
    data = [(torch.zeros(2), torch.zeros(3))]
    assert run(data, fl.on(STEP, nothing)).samples is None
    with pytest.raises(ValueError, match="size="):
        run(data, samples=5)


def test_a_moment_has_a_size_even_without_the_samples_clock():
    log = []
    run([torch.zeros(3)], record(log, STEP, lambda m: (m.size, m.samples)))
    assert log == [(3, None)]


def test_size_is_asked_once_for_each_batch_and_drives_the_limit():
    asked, log = [], []
    loop = fl.Loop(echo, size=lambda batch: asked.append(batch) or len(batch))
    watch = record(log, Events.ITERATION_STARTED, lambda m: (m.size, m.samples))
    loop.run(["ab", "", "cde", "f"], watch, samples=4)
    assert log == [(2, 2), (0, 2), (3, 5)]
    assert asked == ["ab", "", "cde"]


@pytest.mark.parametrize("size", [-1, 0.5, torch.tensor(0.5), None])
def test_a_size_must_be_a_count(size):
    with pytest.raises((TypeError, ValueError), match=r"size\(batch\) returns.*size=lambda"):
        fl.Loop(echo, size=lambda batch: size).run([1])


def test_a_size_may_be_an_integer_tensor():
    assert fl.Loop(echo, size=torch.sum).run([torch.tensor([1, 2]), torch.tensor(0)]).samples == 3


def test_the_samples_clock_cannot_start_late():
    loop, log = fl.Loop(echo), []
    late = fl.on(STEP(fl.at(1)), lambda m: loop.attach(record(log, STEP(every(samples=2)))))
    with pytest.raises(ValueError, match="count_samples"):
        loop.run(range(4), late)
    with pytest.raises(ValueError, match="count_samples"):
        run(4, samples=9, start=run(4))
    assert run(4, fl.count_samples(), epochs=2, start=run(4)).samples is None
    assert run(4, epochs=2, start=run(4, fl.count_samples())).samples == 8
    loop.run(range(4), late, fl.count_samples())
    assert log == [2, 4]


def join(group):
    joined = "".join(group).upper()
    group.report([batch.upper() for batch in group], joined)
    return joined


def parts_after(step, batch):
    log = []
    fl.Loop(step, size=len).run([batch], record(log, STEP, lambda m: m.parts))
    return [(part.batch, part.size, part.output, part.iteration) for part in log[0]]


def test_parts_are_a_groups_batches_with_their_own_outputs():
    assert parts_after(join, Group(["a", "bc"])) == [("a", 1, "A", 1), ("bc", 2, "BC", 1)]


def test_without_a_true_report_the_moment_is_its_only_part():
    group = Group(["a", "bc"])
    assert parts_after(nothing, group) == [(group, 3, None, 1)]
    assert parts_after(lambda group: join(group) + "!", group) == [(group, 3, "ABC!", 1)]
    assert parts_after(echo, "ab") == [("ab", 2, "ab", 1)]


@pytest.mark.parametrize("outputs", [[1], [1, 2, 3]])
def test_a_group_is_a_sequence_that_needs_an_output_for_each_batch(outputs):
    group = Group(iter("ab"))
    assert (list(group), len(group), group[1]) == (["a", "b"], 2, "b")
    with pytest.raises(ValueError, match="2 batches needs as many outputs"):
        group.report(outputs, None)
