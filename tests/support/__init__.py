"""Helpers for the tests. Datasets that spawned workers or scripts must import also live here."""
