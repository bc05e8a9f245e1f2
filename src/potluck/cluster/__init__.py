"""Borrowing the CPUs of a Ray cluster. Start with `sender.py` and `receiving.py`, the loader's two hooks.

A task goes to the relay, which has each node make its samples and then enqueues the task with those attached.
A local worker makes all the others and collates. So whatever fails on a node is made here.
"""
