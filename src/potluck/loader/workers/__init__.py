"""A loader's worker processes: starting them, giving them tasks, and replacing those that die.

Read `worker.py` for what a worker does, then `group.py` for the trainer's side and `recovery.py` for deaths.
`auto_worker.py` and `auto_group.py` add what `num_workers="auto"` needs.
"""
