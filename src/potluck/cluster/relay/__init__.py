"""The relay between a loader and a Ray cluster. It is a process of its own, and the only one to import Ray.

It never imports torch. The actors do, on their nodes.
"""
