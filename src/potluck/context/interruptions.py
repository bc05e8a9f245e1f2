"""Telling a failure of Potluck's own attempt from an exception that the user's signal handler has raised."""

import inspect
import itertools
import traceback


def raise_if_users(error: Exception) -> None:
    """Raise a caught exception again if it came from a signal handler, as a dataset's own timeout does.

    A handler is known by its arguments, which include the frame that it has interrupted.
    """
    for (caller, _), (frame, _) in itertools.pairwise(traceback.walk_tb(error.__traceback__)):
        names, rest_name, _, values = inspect.getargvalues(frame)
        rest = values.get(rest_name or "")
        if any(it is caller for it in (*map(values.get, names), *(rest if type(rest) is tuple else ()))):
            raise error
