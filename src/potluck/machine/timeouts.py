"""The waits and intervals that tests shorten or lengthen, in seconds.

Code reads `timeouts.name` at the moment of use, so a change also reaches processes that are forked later.
A time that no test changes stays a constant beside the code that uses it.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Timeouts:
    """How long Potluck waits for something, and how often it repeats something."""

    # The server and the pool.
    server_start_s: float = 10.0  # For the interpreter that is to run a new server.
    job_reply_s: float = 2.0  # A job's longest wait for the server.
    worker_reply_s: float = 1.0  # A worker's. It picks up a late reply later, without waiting again.
    command_reply_s: float = 5.0  # That of `potluck status` and the like.
    job_report_s: float = 0.25  # Between two of a job's reports to the server.
    job_rejoin_s: float = 0.5  # Between two tries in mid-epoch. It doubles with each server that fails.
    worker_reconnect_s: float = 0.25  # Between a worker's tries to reach a server.
    pool_full_s: float = 0.3  # How long a worker takes the pool to be full, once it was refused a segment.
    pool_clear_s: float = 0.5  # A worker waits this long for a dead server's pool to be freed.

    # Workers.
    worker_exit_s: float = 5.0  # To finish a sample, which may be writing a file. torch allows the same.
    worker_reap_s: float = 1.0  # For the exit code of a worker whose socket has ended.
    worker_idle_s: float = 1.0  # Before an idle worker frees its buffers, which are quick to make again.
    autoscale_s: float = 0.1  # Between the decisions of "auto", each of which reads the limits on memory.
    autoscale_calm_s: float = 0.3  # The same, while the workers are those that it wants.

    # The loader.
    large_state_s: float = 1.0  # At least, between two snapshots of a dataset's or a sampler's large state.
    metrics_update_s: float = 0.25  # Between two reports of its samples to the server.

    # Files and shared functions.
    file_settle_s: float = 3.0  # How old a file's times must be before its status can identify its content.
    slow_key_s: float = 0.005  # A shared function's key may take this long, however cheap the function is.
    slow_read_s: float = 0.0003  # A sample's wait from which files are read ahead. With 0 they always are.
    stuck_read_s: float = 5.0  # A sample waits this long for its read, and then opens the file itself.

    # The cluster.
    relay_connect_s: float = 30.0  # For the relay to reach the cluster.
    relay_send_s: float = 0.05  # For the relay to read a long task.
    node_probe_s: float = 140.0  # For a node to make the first batch. The loader waits 180 in all.

    # Tuning and frameworks.
    tunings_lock_s: float = 5.0  # How long a writer waits for the lock of the stored tunings.
    trial_batch_s: float = 120.0  # How long a trial waits for one batch, unless the loader has a `timeout`.
    trial_lock_s: float = 10.0  # For how long a trial that is deadlocked is started again.
    script_exit_s: float = 15.0  # For a script to unwind, once `tune` or `verify` has given its answer.
    other_ranks_s: float = 10.0  # How long rank 0 waits for the other ranks' loader states.


timeouts = Timeouts()
