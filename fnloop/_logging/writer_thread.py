"""The bounded queue between training and a writer, and the thread that empties it."""

import copy
import threading
import time
from collections import deque
from functools import partial
from typing import Final

from fnloop._logging.batch import Batch, Row, count
from fnloop._logging.sink import Context, Outcome, Uploading, Writer
from fnloop._process import background, deadlines, signals

CAPACITY: Final = 250_000
"""In the weight of scalars, of at most 200 bytes each."""
BATCH: Final = 10_000
SECONDS_BETWEEN_BATCHES: Final = 0.5
SECONDS_BETWEEN_TRIES: Final = (0.05, 2.0)
"""The first pause after an error, and the longest. In between they double."""
SECONDS_TO_FLUSH: Final = 5.0
SECONDS_TO_RECOVER: Final = 30.0
"""How long the end of a run waits for a tracker that takes nothing."""


class WriterThread:
    """Each counter has one thread that changes it, so that logging takes no lock."""

    def __init__(self, label: str, writer: Writer, context: Context) -> None:
        self._label = label
        self._writer = writer
        self._context = context
        self.notes = copy.copy(context.notes)
        """The writer's notes between two batches, when they are safe to read."""
        self._queue: deque[Row] = deque()
        self._batch = Batch([])
        self._batch_weight = 0
        self._singles: deque[Batch] = deque()
        self._weight_in = self._weight_out = 0
        self._records_in = self._records_stored = 0
        self._overdue = 0
        """The weight that a flush waited for in vain."""
        self._error: str | None = None
        self._troubled = self._abandoned = False
        self._closed = threading.Event()
        self._outcome: Outcome | None = None
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._direct = bool(getattr(writer, "direct", False))
        self._batch_began = 0.0
        self._thread = threading.Thread(target=self._serve, name=f"fnloop {label}", daemon=True)
        if not self._direct:
            self._thread.start()

    def put(self, row: Row) -> None:
        weight = row[0]
        self._records_in += (len(row) - 3) // 2  # This is `count`, without the call.
        waiting = self._weight_in - self._weight_out
        if waiting and waiting + weight > CAPACITY:
            self._complain("is too slow, and records are being dropped. Log less often")
            return
        self._weight_in += weight
        self._queue.append(row)
        if self._direct:
            self._drain()
        elif waiting < BATCH <= waiting + weight:
            self._wake.set()

    def flush(self) -> None:
        """Wait a little for all so far to be stored, unless the tracker is known to be behind."""
        goal = self._weight_in
        if self._direct or self._weight_out < self._overdue:
            return
        self._wake.set()
        stored = partial(self._progress.wait_for, lambda: self._weight_out >= goal or self._error)
        with self._progress:
            if not background.wait(stored, SECONDS_TO_FLUSH):
                self._overdue = goal
        if self._weight_out >= goal:  # The writer rests, and may have notes from outside a batch.
            self.notes = copy.copy(self._context.notes)

    def finish(self, outcome: Outcome) -> None:
        """Have the rest stored and the writer closed. `join` waits for that."""
        self._outcome = outcome
        self._wake.set()
        if self._direct:
            self._drain()
            self._close(outcome)

    def join(self) -> None:
        began, stuck_for = self._batch_began, time.monotonic() - self._batch_began

        def seconds() -> float:
            is_urgent = self._batch and self._batch_began == began and signals.pending()
            least = max(SECONDS_TO_FLUSH, SECONDS_TO_RECOVER - stuck_for)
            return least if is_urgent else SECONDS_TO_RECOVER

        try:
            background.wait(self._closed.wait, seconds, self._done_so_far)
        finally:
            self._abandoned = True
            self._wake.set()
        if self._error:  # It is between tries, and can still mark the run as ended.
            background.wait(self._closed.wait, SECONDS_TO_FLUSH)
        lost = self._records_in - self._records_stored
        if not self._closed.is_set():
            # A client that took every record may only be slow, so it gets more time at exit.
            dead = bool(self._batch) or signals.pending() is not None
            at_exit = deadlines.SECONDS_TO_CLEAN_UP if dead else deadlines.timeout()
            deadlines.give_up(self._label, deadlines.stack_of(self._thread), at_exit)
        if lost:
            why = f" The last error was {self._error}." if self._error else ""
            self._context.warn(
                f"{self._label} dropped {lost} of {self._records_in} records.{why} "
                "Check that the tracker answers and accepts them, or log less often."
            )
        elif not self._closed.is_set():
            self._context.warn(
                f"{self._label} is slow to close, and does so in the background. "
                "If its run stays open, end it in the tracker. At exit it gets up to "
                f"{deadlines.timeout():g} seconds more, which {deadlines.VARIABLE} sets."
            )

    def _done_so_far(self) -> tuple[int, int]:
        writer = self._writer
        return self._records_stored, writer.files_sent() if isinstance(writer, Uploading) else 0

    def _serve(self) -> None:
        first, longest = SECONDS_BETWEEN_TRIES
        pause, backoff = SECONDS_BETWEEN_BATCHES, first
        while not self._abandoned:
            self._wake.wait(pause)
            self._wake.clear()
            last = self._outcome is not None  # Read first: nothing is put after it is set.
            if not self._drain():
                pause, backoff = backoff, min(backoff * 2, longest)
            elif last:
                break
            else:
                pause, backoff = SECONDS_BETWEEN_BATCHES, first
        self._close(self._outcome or "failed")

    def _drain(self) -> bool:
        """Store all that waits, and say whether that went well."""
        try:
            while (self._batch or self._queue) and not self._abandoned:
                if not self._batch:
                    self._take_batch()
                self._store_batch()
                self.notes = copy.copy(self._context.notes)
                self._weight_out += self._batch_weight
                self._batch, self._batch_weight, self._error = Batch([]), 0, None
                self._announce()
        except Exception as error:
            self._complain(
                f"failed with {error!r}. Training goes on, and the records wait for it. "
                "Check that it is running and can be reached"
            )
            self._error = repr(error)
            self._announce()
            return False
        return True

    def _take_batch(self) -> None:
        self._batch_began = time.monotonic()
        queue, rows, total = self._queue, self._batch.rows, 0
        while queue and total < BATCH:
            rows.append(row := queue.popleft())
            total += row[0]
        self._batch_weight = total

    def _store_batch(self) -> None:
        if not self._singles and self._refusal(self._batch):
            self._singles.extend(
                Batch([row[:3] + row[at : at + 2]])
                for row in self._batch.rows
                for at in range(3, len(row), 2)
            )
        while self._singles:
            if error := self._refusal(self._singles[0]):
                tag = self._singles[0][0].records[0].tag
                self._complain(
                    f"refused {tag!r} with {error!r}. Such records are dropped. "
                    "Correct them, or log them to another sink"
                )
            self._singles.popleft()

    def _refusal(self, batch: Batch) -> Exception | None:
        try:
            self._writer.write(batch)
        except (ValueError, TypeError) as error:
            return error
        self._records_stored += sum(map(count, batch.rows))
        return None

    def _close(self, outcome: Outcome) -> None:
        try:
            deadline = deadlines.Deadline(self._label, "closing")
            deadline.call(lambda: self._writer.close(outcome), in_this_thread=True)
            if self._abandoned:  # It answers again.
                deadlines.given_up.pop(self._label, None)
        except Exception as error:
            self._context.warn(
                f"{self._label} could not end its run: {error!r}. "
                "If it stays open, end it in the tracker."
            )
        finally:
            self._closed.set()

    def _announce(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def _complain(self, what: str) -> None:
        if not self._troubled:
            self._troubled = True
            self._context.warn(f"{self._label} {what}.")
