"""The interpreter: one run of a plan around a step."""

from contextlib import ExitStack

import torch

from fnloop import _arguments as arguments
from fnloop._checkpoint.manager import Access, CheckpointManager
from fnloop._checks import metrics, triggers
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._data.sharing import share
from fnloop._distributed.coordinator import Decision, RankCoordinator
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig, limit_reached
from fnloop._interpreter.dispatch import Dispatcher
from fnloop._interpreter.handles import Attachments
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.readings import Reader
from fnloop._interpreter.result import Result
from fnloop._interpreter.scopes import Scopes
from fnloop._interpreter.snapshot import Ending, Phase, Snapshot, Status
from fnloop._interpreter.state import RunState
from fnloop._interpreter.stepping import Stepper
from fnloop._language.commands import Stop
from fnloop._language.events import Events
from fnloop._language.moments import RunInfo
from fnloop._torch import ranks
from fnloop._torch.randomness import RandomState


class Run:
    def __init__(self, job: RunConfig, custody: CheckpointManager) -> None:
        start = job.start
        self._job = job
        self._custody = custody
        self._phase = start.phase
        self._scopes = Scopes(job.parent, start.scopes)
        self._board = RunState(start.finals, start.history)
        self._odometer = RunClock(_setting(job, self._scopes), self._board, job.timer, start.clock)
        self._switchboard = EventBus(self._odometer, start.tallies)
        self._roster = ActivePlans(self._odometer, self._switchboard, self._scopes, start)
        self._dispatcher = Dispatcher(self._odometer, self._switchboard, self._roster)
        self._dispatcher.ending = None if start.stopping is None else Stop(start.stopping)
        self._feed = DataCursor(job.data, job.epoch_length, self._odometer, start.position)
        self._team = RankCoordinator(job, self._odometer, self._switchboard)
        self._stepper = Stepper(
            job, self._odometer, self._switchboard, self._dispatcher, self._feed, self._team
        )

    def execute(self, attachments: Attachments) -> Result:
        with ExitStack() as stack:
            stack.callback(self._roster.close)
            stack.callback(attachments.serve(self._roster, self._job))
            stack.enter_context(self._scopes)
            stack.push(self._custody.settle)
            stack.callback(self._feed.close)
            stack.callback(share(self._feed, self._odometer.frame.setting))
            self._open()
            try:
                end = self._advance()
                if end.status is Status.SUSPENDED:
                    self._scopes.tell_suspended()
                else:
                    self._feed.hold_place()
                    self._dispatcher.announce(Events.COMPLETED)
                    if self._team.rank == 0:  # The others lack what is published there alone.
                        metrics.at_the_end(self._roster.parts(), self._board)
                    self._feed.allow_more()
                result = Result(*end, self._snapshot(), self._board.live.copy())
                self._custody.save_at_the_end(result, self._dispatcher.saves)
            except BaseException as error:
                self._team.give_up(error)
                self._dispatcher.fail(error)
                raise
            self._custody.obey_signal()
            return result

    def _advance(self) -> Ending:
        """Go from boundary to boundary until the run ends."""
        while not (end := self._boundary()):
            if self._phase is Phase.UNSTARTED:
                self._phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.STARTED)
            elif self._phase is Phase.BETWEEN_EPOCHS:
                self._phase = Phase.IN_EPOCH
                self._odometer.begin_epoch(self._team.epoch_length(self._feed.begin_epoch()))
                self._switchboard.begin_epoch()
                self._dispatcher.announce(Events.EPOCH_STARTED)
            elif self._phase is Phase.IN_EPOCH:
                self._phase = self._stepper.iterate(may_leave=self._custody.watches_signals)
            else:
                self._phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.EPOCH_COMPLETED)
        return end

    def _boundary(self) -> Ending | None:
        """Agree with any other ranks on whether to go on, and take the checkpoints that are due."""
        if self._team.is_apart(self._phase):
            return None
        self._switchboard.interrupted = False
        custody, saves = self._custody, self._dispatcher.saves
        end, signal, due = self._end(), custody.signal, custody.due(saves)
        if self._team.size > 1:
            own = Decision(end, self._phase, signal, due)
            end, self._phase, signal, due = self._team.agree(own, busy=bool(self._roster.inbox))
        if end and end.status is Status.STOPPED:
            self._dispatcher.ending = Stop(end.reason)
        if end and end.status is Status.EXHAUSTED:
            arguments.warn(
                f"The run ended early: {end.reason}. For more, pass data that can be read again, "
                "such as a list or a DataLoader; or lower the limit."
            )
        return custody.at_a_boundary(end, signal, due)

    def _end(self) -> Ending | None:
        """Whether this rank would end the run here, and why."""
        dispatcher, clock = self._dispatcher, self._odometer.clock()
        if dispatcher.epoch_ending and self._phase is Phase.IN_EPOCH:
            self._phase = Phase.EPOCH_OVER
        dispatcher.epoch_ending = False
        if ending := dispatcher.ending:
            status = Status.STOPPED if isinstance(ending, Stop) else Status.SUSPENDED
            return Ending(status, ending.reason)
        if self._phase in (Phase.UNSTARTED, Phase.EPOCH_OVER):
            return None
        in_epoch = self._phase is Phase.IN_EPOCH
        limit = limit_reached(self._job.limits, clock, in_epoch=in_epoch)
        if limit and in_epoch and self._stepper.just_ended():
            self._phase = Phase.EPOCH_OVER
            return None
        if self._feed.position.ended and (not limit or self._feed.fell_short()):
            return Ending(Status.EXHAUSTED, f"the data ran out after {clock.iteration} iterations")
        return Ending(Status.FINISHED, limit) if limit else None

    def _open(self) -> None:
        parts = self._roster.parts()
        metrics.before_the_run(parts)
        triggers.before_the_run(parts, self._job)
        if self._job.counts_samples(parts):
            self._odometer.samples = self._odometer.samples or 0
        self._roster.open()
        self._team.open(measures=any(part.publishes for part in parts))
        self._feed.notes_first_batches = bool(self._roster.keepers)
        self._feed.find_place(in_epoch=self._phase is Phase.IN_EPOCH)
        if self._phase is Phase.IN_EPOCH:
            self._team.rejoin(self._feed.length())
        if random := self._job.start.random:
            random.restore(sources.generators_of(self._job.data))
        self._custody.open(
            Access(
                self._job, self._roster, self._odometer, self._switchboard.interrupt, self._snapshot
            )
        )

    def _snapshot(self) -> Snapshot:
        ending = self._dispatcher.ending
        # An evaluation's draws are undone anyway.
        inner = self._job.parent is not None and not self._roster.keepers
        fleeting = inner and not torch.is_grad_enabled()
        return Snapshot(
            identity=self._job.start.identity,
            clock=self._odometer.clock(),
            phase=self._phase,
            stopping=ending.reason if isinstance(ending, Stop) else None,
            position=self._feed.place(),
            random=None if fleeting else RandomState.capture(sources.generators_of(self._job.data)),
            tallies=self._switchboard.tallies(),
            folds=self._roster.folds(),
            scopes=self._scopes.states(),
            detached=self._roster.detached(),
            finals=self._board.finals(),
            history={name: tuple(entries) for name, entries in self._board.history.items()},
        )


def _setting(job: RunConfig, scopes: Scopes) -> RunInfo:
    (rank, world_size), reader = ranks.world(), Reader()
    return RunInfo(
        limits=job.limits,
        rank=rank,
        world_size=world_size,
        parent=job.parent,
        step=job.step,
        data=job.data,
        size_of=job.size_of,
        read=reader.readings,
        read_running=reader.running,
        gather=ranks.gather,
        scopes=scopes,
    )
