"""The relay between a loader and a Ray cluster. It is a process of its own, and the only one to import Ray.

Start with `dispatcher.py`. The relay never imports torch; the actors do, on their nodes.
"""
