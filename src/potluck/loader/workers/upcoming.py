"""Looking at the indices of the tasks in a worker's inbox, so that their files can be read ahead."""

import io
import pickle
from collections import deque
from typing import Any

from potluck.context.interruptions import raise_if_users
from potluck.loader.workers import messages as m


class _PlainUnpickler(pickle.Unpickler):
    """Refuses the user's classes, whose code must run once, and when their task's turn has come."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("potluck", "numpy"):
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)


def upcoming_indices(inbox: deque[m.Command], batched: bool, place: int) -> list[Any] | None:
    """Return the indices of the task at a place in the inbox, or None if that holds no task."""
    if place >= len(inbox) or not isinstance(task := inbox[place], m.Task):
        return None
    try:
        indices = _PlainUnpickler(io.BytesIO(task.indices)).load()[0]
    except Exception as error:  # It is the task's error, in its turn.
        raise_if_users(error)
        return []
    return [indices] if not batched else indices if type(indices) is list else []
