"""The process that owns the pool and decides who may fill which part. It never runs user code.

Start with `state.py`, which handles each request; `main.py` has the sockets. The decisions are pure code:
`tree.py` (what to publish), `order.py` (shared order), `shares.py` (CPUs) and `memory/` (what to keep).
"""
