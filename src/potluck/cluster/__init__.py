"""Borrowing a cluster's CPUs. Nothing here knows Ray, which only the relay's process imports.

A task goes to the relay, which has each node make its own samples and then puts the task on the board
with them. A local worker makes all the others and collates. So whatever fails on a node is made here.
"""
