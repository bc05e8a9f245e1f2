"""A folder for `PYTHONPATH`. Python runs its `sitecustomize` at start-up, so it holds nothing else."""
