"""From loaders' profiles to a verdict on what limits them, and to the page that shows it.

Start with `verdict.py`; `page.py` builds the HTML. Nothing here knows torch or sockets.
"""
