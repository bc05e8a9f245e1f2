"""What the user is told, once, when sharing fails or the pool is not as asked."""

from potluck.machine.notices import say_once
from potluck.machine.sizes import format_size


def say_alone(reason: str) -> None:
    say_once("alone", f"can't use a server ({reason}). This job runs alone, with the same batches.")


def say_unanswered() -> None:
    say_once(
        "alone",
        "the server is not answering; it may be paused. "
        "This job runs alone until it does, with the same batches.",
    )


def say_lost(stopped: bool) -> None:
    if stopped:
        say_once("stopped", "the server was stopped. This job starts another at its next epoch.")
    else:
        say_once("lost", "the server has gone, and its pool. Another is starting; the batches are the same.")


def say_trouble(reason: str) -> None:
    say_once(
        "trouble",
        f"a worker can't use the pool ({reason}), so it runs alone, with the same batches. "
        "If memory is short, lower POTLUCK_MEMORY.",
    )


def say_denied(reason: str) -> None:
    say_once("trouble", f"a worker runs alone, with the same batches, because {reason}.")


def say_pool_differs(memory: int) -> None:
    say_once(
        "memory",
        f"other jobs are using a pool of {format_size(memory)}, which this job shares. "
        "POTLUCK_MEMORY takes effect when a job starts with no other running.",
    )


def say_pool_is_cut(wanted: int, available: int, given: int) -> None:
    say_once(
        "too much",
        f"POTLUCK_MEMORY asks for {format_size(wanted)}, but {format_size(available)} is available. "
        f"A new pool gets {format_size(given)}.",
    )


def say_order_is_too_large() -> None:
    say_once(
        "large order",
        "this job keeps its own order, because the server has too little memory to share it. The server runs "
        "under the limit of the job that started it: run `potluck stop`, and start the largest job first.",
    )


def say_order_would_pay(jobs: int, decodes_per_file: float) -> None:
    say_once(
        "order",
        f"{jobs} jobs read this dataset in their own orders, and have decoded each file "
        f'{decodes_per_file:.1f} times between them. With share="order" (or POTLUCK_SHARE=order) in each, '
        "that would be about once; the order of the samples would then differ from torch's.",
    )
