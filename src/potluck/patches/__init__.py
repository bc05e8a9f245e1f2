"""The patches of other libraries, through which Potluck sees inside an unchanged dataset.

A patch acts only during a fetch. Start with `registry.py`. A new decoder is a row in `decoders.py`.
"""
