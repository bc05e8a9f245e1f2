"""The process that owns the pool and decides who may fill which part. It never runs user code."""
