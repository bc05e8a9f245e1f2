"""A crew whose workers come and go while they work through one board."""

import itertools
import socket
from typing import Any

from potluck.client.store import Ticket
from potluck.loader import auto_worker, template
from potluck.loader.board import Board
from potluck.loader.crew import QUICK_EXIT_S, Crew, Member
from potluck.loader.orders import Brief, Hire, Left, Outcome, Ready, Retire
from potluck.machine.forks import Descriptor
from potluck.machine.notices import say_once
from potluck.protocol.wire import Wire
from potluck.steps.tally import Tally

_NO_TASK = -1
_MOST_STARTING = 64  # So many requests fit the template's socket.
_serials = itertools.count()


class AutoCrew(Crew):
    """Members are known by their serials. Only the thread that sends may add or remove any."""

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self.board = Board()
        self.epoch: tuple[int, Ticket | None] = (0, None)
        self.serials: set[int] = set()  # Of every worker whose process has not been seen to end.
        self._template: template.Template | None = None
        self._hired = 0
        self._numbers: dict[int, int] = {}  # What `worker_init_fn` was given.
        self._starting: set[int] = set()  # Hired from the template, and yet to take a task.
        self._retiring: set[int] = set()
        self._dismissed: list[Member] = []
        self._can_hire = self._has_hired = False

    @property
    def can_hire(self) -> bool:
        return self._can_hire

    @property
    def staying(self) -> list[int]:
        """Ordered by their numbers."""
        return sorted(self._members.keys() - self._retiring, key=self._numbers.__getitem__)

    def is_staffed(self, count: int) -> bool:
        return len(self._members) == count and not self._starting

    def start_first(self, brief: Brief) -> None:
        hire = self._next_hire()
        with self.board.reader() as tasks:
            self._enrol(hire, Member(hire.serial, *self._launch(auto_worker.main, hire, [brief], tasks)))

    def start_template(self, brief: Brief) -> None:
        # A module doesn't pickle, and the default start method is handed down anyway.
        context = self._context if hasattr(self._context, "_name") else None
        with self.board.reader() as tasks:
            self._template = template.Template(self._launch(template.main, context, [brief], tasks)[1])
        self._can_hire = True

    def resize(self, count: int) -> None:
        """A worker on its way out keeps its place until it has gone, since it still has its memory."""
        for serial in self.staying[count:]:
            self.retire(serial)
        while self._can_hire and len(self.serials) < count and len(self._starting) < _MOST_STARTING:
            self._hire()
        if not self._members and not self._can_hire:
            raise RuntimeError(f"DataLoader has no workers left, and can't start one ({self._trouble()}).")

    def retire(self, serial: int) -> None:
        self._retiring.add(serial)
        self._send(self._members[serial], Retire())

    def recycle(self, serial: int) -> None:
        """The last worker stays until the template is known to be able to start another."""
        if self._has_hired or len(set(self.staying) - self._starting) > 1:
            self.retire(serial)
        elif len(self.serials) == 1:
            self._hire()

    def dismiss(self, serial: int) -> None:
        """For a worker whose `Left` has been received."""
        member = self._members.pop(serial)
        member.close()
        self._dismissed.append(member)
        self._retiring.discard(serial)
        if serial in self._starting:
            self._starting.remove(serial)
            member.process.join(1)
            self._stop_hiring(self._trouble(f"one ended with exit code {member.process.exitcode}"))

    def sweep(self) -> list[int]:
        """The serials of dismissed workers whose processes have ended since the last call."""
        if self._template and not self._template.listen() and self._can_hire:
            self._stop_hiring("the process that starts them has ended")
        gone = [member for member in self._dismissed if not member.process.is_alive()]
        for member in gone:
            self._dismissed.remove(member)
            self._children = [child for child in self._children if child is not member.process]
            self.serials.remove(member.key)
            del self._numbers[member.key]
        return [member.key for member in gone]

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        if self.is_owned:
            self.board.clear()
            self.board.close()
            if self._template:
                self._template.close()
        super().close(patience_s)

    def _next_hire(self) -> Hire:
        """A number is used again, but never a seed: a generator seeded from it would repeat its draws."""
        taken = set(self._numbers.values())
        number = next(number for number in itertools.count() if number not in taken)
        self._hired += 1
        return Hire(next(_serials), number, self._hired - 1, *self.epoch)

    def _enrol(self, hire: Hire, member: Member) -> None:
        self.serials.add(hire.serial)
        self._numbers[hire.serial], self._members[hire.serial] = hire.number, member

    def _hire(self) -> None:
        assert self._template is not None
        hire, wire = self._next_hire(), None
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                wire = Wire(ours).disowned_in_children()
                process = self._template.start(hire, theirs)
        except OSError as error:
            if wire:
                wire.close()
            self._stop_hiring(str(error))
            return
        self._starting.add(hire.serial)
        self._enrol(hire, Member(hire.serial, process, wire))

    def _trouble(self, otherwise: str = "see the earlier warning") -> str:
        return (self._template and self._template.trouble) or otherwise

    def _stop_hiring(self, reason: str) -> None:
        self._can_hire = False
        say_once(
            "hiring",
            f'num_workers="auto" can\'t add a worker during an epoch ({reason}). '
            "It carries on with those that it has, with the same batches.",
        )

    def _open(self, member: Member, message: Any, files: list[Descriptor]) -> Outcome:
        if isinstance(message, Ready):
            self._has_hired |= member.key in self._starting
            self._starting.discard(member.key)
        member.left = isinstance(message, Left)
        if isinstance(message, Ready | Left):
            return Outcome(_NO_TASK, Tally(), news=(member.key, message))
        outcome = super()._open(member, message, files)
        outcome.news = member.key, message.reading
        return outcome

    def _lose(self, member: Member) -> None:
        """One that never got as far as a task takes nothing with it."""
        if member.key in self._starting:
            member.wire.hang_up()  # It takes no task before its `Ready` is sent, which from now on fails.
            while self._read(member):
                pass
        if member.key not in self._starting:
            super()._lose(member)
        self._outcomes.append(self._open(member, Left(), []))
