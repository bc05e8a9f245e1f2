"""`potluck verify`: a script's loaders through torch and through Potluck, from one seed."""

from potluck.cli.verify.verdict import run_verify

__all__ = ["run_verify"]
