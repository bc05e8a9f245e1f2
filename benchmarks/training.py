"""Training ResNet-50 on a GPU, with torch's loader and with Potluck's, given the same arguments.

python -m benchmarks.training PHOTOS
"""

import argparse
import contextlib
import statistics
import time

import torch
from msgspec.structs import replace

from benchmarks.common import describe_machine, distinct_files, parser, print_ratio
from benchmarks.jobs import JobSpec
from potluck.cli.demo.job_group import JobGroup, Result, private_server
from potluck.machine.timeouts import timeouts

# Jobs, and the workers of each. All jobs share one GPU.
CASES = {"few": (1, 4), "many": (1, 16), "three": (3, 2)}
EPOCHS = {"first epoch": slice(0, 1), "second epoch": slice(1, 2)}


def _options() -> argparse.Namespace:
    arguments = parser(__doc__, list(CASES))
    arguments.set_defaults(files=12_800)
    arguments.add_argument("--batch-size", type=int, default=256)
    arguments.add_argument("--device", type=torch.device, default="cuda")
    return arguments.parse_args()


def _run(group: JobGroup, specs: list[JobSpec], **changes: object) -> Result:
    """With a new server, and so an empty pool of the default size."""
    with private_server() as environment:
        return group.run([replace(spec, environment=environment, **changes) for spec in specs])


def _compare(group: JobGroup, specs: list[JobSpec], repeats: int) -> None:
    title = f"{len(specs)} × {specs[0].workers} workers"
    ceiling = _run(group, specs, epochs=1, extras=specs[0].extras | {"loads": False}).rate()
    print(f"{title}, with no loader: {ceiling:,.0f}/s", flush=True)
    pairs = []
    for number in range(repeats):  # Every other round starts with Potluck, so that drift favours nobody.
        order = (True, False) if number % 2 else (False, True)
        results = {potluck: _run(group, specs, potluck=potluck) for potluck in order}
        pairs.append((results[False], results[True]))
    for name, epochs in EPOCHS.items():
        print_ratio(f"{title}, {name}", [(a.rate(epochs), b.rate(epochs)) for a, b in pairs], None)
    reused = statistics.median(ours.total("reused") / ours.total("samples") for _, ours in pairs)
    print(f"{title}: Potluck took {reused:.0%} of the decodes from the pool", flush=True)


def main() -> None:
    options = _options()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    device = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    print(f"{device}; {describe_machine()}. {options.files:,} files, {options.repeats} runs.", flush=True)
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(distinct_files(options.photos, options.files))
        settled = time.monotonic() + timeouts.file_settle_s
        most_jobs = max(CASES[case][0] for case in options.cases)
        group = stack.enter_context(contextlib.closing(JobGroup(most_jobs, "benchmarks.training_job")))
        time.sleep(max(0, settled - time.monotonic()))  # A dataset's files were not written a moment ago.
        for jobs, workers in map(CASES.get, options.cases):
            extras = {"device": str(options.device), "loads": True}
            spec = JobSpec(
                files.folder, False, 0, len(EPOCHS), workers, batch_size=options.batch_size, extras=extras
            )
            _compare(group, [replace(spec, seed=seed) for seed in range(jobs)], options.repeats)


if __name__ == "__main__":
    main()
