"""The interpreter: one run of a plan around a step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice

import torch.distributed

from fnloop import _arguments as arguments
from fnloop._interpreter import check
from fnloop._interpreter.board import Board, Reader
from fnloop._interpreter.dispatch import Dispatcher
from fnloop._interpreter.errors import note
from fnloop._interpreter.feed import Feed
from fnloop._interpreter.handles import Attachments
from fnloop._interpreter.job import Job, limit_reached
from fnloop._interpreter.odometer import Odometer
from fnloop._interpreter.result import Result
from fnloop._interpreter.roster import Roster
from fnloop._interpreter.scopes import Scopes
from fnloop._interpreter.snapshot import Phase, Snapshot, Status
from fnloop._interpreter.switchboard import Switchboard
from fnloop._language.commands import Stop
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, BeforeStep, Setting
from fnloop._support import sources
from fnloop._support.randomness import RandomState


class Run:
    def __init__(self, job: Job) -> None:
        start = job.start
        self._job = job
        self._phase = start.phase
        self._scopes = Scopes(job.parent, start.scopes)
        self._board = Board(start.finals, start.history)
        self._odometer = Odometer(_setting(job, self._scopes), self._board, job.timer, start.clock)
        self._switchboard = Switchboard(self._odometer, start.tallies)
        self._roster = Roster(self._odometer, self._switchboard, self._scopes, start)
        self._dispatcher = Dispatcher(self._odometer, self._switchboard, self._roster)
        self._feed = Feed(job.data, job.epoch_length, self._odometer, start.position)
        self._step = job.step_with(self._odometer.clock)
        self._during_keys: list[object] = []

    def execute(self, attachments: Attachments) -> Result:
        with ExitStack() as stack:
            stack.callback(attachments.serve(self._roster, self._job))
            stack.enter_context(self._scopes)
            stack.callback(self._feed.close)
            self._open()
            try:
                status, reason = self._advance()
                if status is not Status.SUSPENDED:
                    self._dispatcher.announce(Events.COMPLETED)
                    check.at_the_end(self._roster.parts(), self._board)
                    self._feed.allow_more()
            except BaseException as error:
                self._dispatcher.fail(error)
                raise
            return Result(status, reason, self._snapshot(), self._board.live.copy())

    def _advance(self) -> tuple[Status, str]:
        """Go from boundary to boundary until the run ends."""
        while not (end := self._end()):
            if self._phase is Phase.UNSTARTED:
                self._phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.STARTED)
            elif self._phase is Phase.BETWEEN_EPOCHS:
                self._phase = Phase.IN_EPOCH
                self._odometer.begin_epoch(self._feed.begin_epoch())
                self._switchboard.begin_epoch()
                self._dispatcher.announce(Events.EPOCH_STARTED)
            elif self._phase is Phase.IN_EPOCH:
                self._iterate()
            else:
                self._phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.EPOCH_COMPLETED)
        return end

    def _iterate(self) -> None:
        """Take steps, until the epoch ends, a limit is reached or a handler interrupts."""
        odometer, switchboard, fire = self._odometer, self._switchboard, self._dispatcher.fire
        started, around, completed = switchboard.started, switchboard.around, switchboard.completed
        switchboard.interrupted = False
        step = self._dispatcher.observing.step(self._step)
        iteration = odometer.iteration
        for batch in self._batches():
            odometer.iteration = iteration = iteration + 1
            if iteration >= started.due:
                fire(
                    started,
                    iteration,
                    odometer.moment(BeforeStep, started.event, (batch, odometer.size)),
                )
            try:
                output = step(batch) if iteration < around.due else self._step_within(batch)
            except BaseException as error:
                note(error, f"raised in the step, at {odometer.place()}")
                raise
            if iteration >= completed.due:
                fire(
                    completed,
                    iteration,
                    odometer.moment(AfterStep, completed.event, (batch, odometer.size, output)),
                )
                if switchboard.interrupted:
                    return self._forget_durings()
            del output  # It may hold a graph, and the next step needs that memory.
        if not limit_reached(self._job.limits, odometer.clock(), in_epoch=True):
            self._feed.ran_dry()
            began_in_vain = not odometer.epoch_iteration
            self._phase = Phase.BETWEEN_EPOCHS if began_in_vain else Phase.EPOCH_OVER
        return None

    def _end(self) -> tuple[Status, str] | None:
        """Whether the run ends at this boundary, and why."""
        dispatcher, clock = self._dispatcher, self._odometer.clock()
        if dispatcher.epoch_ending and self._phase is Phase.IN_EPOCH:
            self._phase = Phase.EPOCH_OVER
        dispatcher.epoch_ending = False
        if ending := dispatcher.ending:
            return Status.STOPPED if isinstance(ending, Stop) else Status.SUSPENDED, ending.reason
        if self._phase in (Phase.UNSTARTED, Phase.EPOCH_OVER):
            return None
        in_epoch = self._phase is Phase.IN_EPOCH
        limit = limit_reached(self._job.limits, clock, in_epoch=in_epoch)
        if limit and in_epoch and self._feed.just_ended():
            self._phase = Phase.EPOCH_OVER
            return None
        if self._feed.position.ended and (not limit or self._feed.fell_short()):
            reason = f"the data ran out after {clock.iteration} iterations"
            arguments.warn(
                f"The run ended early: {reason}. For more, pass data that can be read again, "
                "such as a list or a DataLoader; or lower the limit."
            )
            return Status.EXHAUSTED, reason
        return (Status.FINISHED, limit) if limit else None

    def _batches(self) -> Iterator[object]:
        batches = self._dispatcher.observing.batches(self._feed.batches())
        limits = self._job.limits
        if limits.iterations is not None:
            batches = islice(batches, limits.iterations - self._odometer.iteration)
        return batches if self._odometer.samples is None else self._counted(batches, limits.samples)

    def _counted(self, batches: Iterable[object], limit: int | None) -> Iterator[object]:
        for batch in batches:
            if self._odometer.count(batch) >= (limit or float("inf")):
                self._switchboard.interrupt()
            yield batch

    def _step_within(self, batch: object) -> object:
        """The step, inside the `during` plans that chose it."""
        moment = self._odometer.moment(
            BeforeStep, Events.ITERATION_STARTED, (batch, self._odometer.size)
        )
        with ExitStack() as stack:
            self._during_keys = self._dispatcher.enter_durings(stack, moment)
            if self._during_keys:
                self._switchboard.interrupt()  # So that their values end with this iteration.
            # An observer may have joined since this iteration began.
            return self._dispatcher.observing.step(self._step)(batch)

    def _forget_durings(self) -> None:
        while self._during_keys:
            self._board.drop(self._during_keys.pop())

    def _open(self) -> None:
        parts = self._roster.parts()
        check.before_the_run(parts, self._job)
        if self._job.counts_samples(parts):
            self._odometer.samples = self._odometer.samples or 0
        self._roster.open()
        if random := self._job.start.random:
            random.restore(sources.generators_of(self._job.data))

    def _snapshot(self) -> Snapshot:
        return Snapshot(
            clock=self._odometer.clock(),
            phase=self._phase,
            position=self._feed.position,
            random=RandomState.capture(sources.generators_of(self._job.data)),
            tallies=self._switchboard.tallies(),
            folds=self._roster.folds(),
            scopes=self._scopes.states(),
            detached=self._roster.detached(),
            finals=self._board.finals(),
            history={name: tuple(entries) for name, entries in self._board.history.items()},
        )


def _setting(job: Job, scopes: Scopes) -> Setting:
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    return Setting(
        limits=job.limits,
        rank=torch.distributed.get_rank() if several else 0,
        world_size=torch.distributed.get_world_size() if several else 1,
        parent=job.parent,
        step=job.step,
        data=job.data,
        size_of=job.size_of,
        read=Reader(),
        scopes=scopes,
    )
