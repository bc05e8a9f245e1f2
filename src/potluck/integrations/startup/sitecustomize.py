"""Installs Potluck in each Python that a program starts, and then gives way to the user's own module.

Any interpreter may run this, of any version, with or without Potluck.
"""

import os
import sys

if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]

    try:
        from potluck.integrations import installing
    except (ImportError, SyntaxError):
        pass
    else:
        installing.start_up()

    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this)
