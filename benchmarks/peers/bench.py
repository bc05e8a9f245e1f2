"""Running a case's loaders in turn, and checking what they give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.common import Files, run_cold
from benchmarks.jobs import JobSpec
from benchmarks.peers.cases import Case, Entrant
from benchmarks.peers.settings import Settings
from potluck.cli.demo.job_group import JobGroup, Result

# Samples in an epoch that is timed, and in one that is checked.
_IN_MEMORY = {"cifar": (20_000, 1_000), "own": (20_000, 1_000), "tensors": (60_000, 1_000)}


@dataclass
class Bench:
    group: JobGroup
    files: Files
    few_files: Files  # For checks, and for the wait for a first batch.
    settings: Settings

    def repeat(self, case: Case, entrants: Sequence[Entrant], repeats: int) -> list[list[Result]]:
        """By entrant. Every other round runs backwards, so that drift favours nobody."""
        results: list[list[Result]] = [[] for _ in entrants]
        for number in range(repeats):
            for entrant, own in list(zip(entrants, results, strict=True))[:: -1 if number % 2 else 1]:
                own.append(self._run(case, entrant))
        return results

    def check(self, case: Case, entrant: Entrant) -> bool:
        """Whether its batches were compared with torch's. Exits if they differ.

        Hashing would weigh on the faster loader, so this is a run of its own, with the timed run's arguments.
        """
        if entrant.library == "torch":
            return False
        short = replace(case, seconds=0, epochs=2 if case.seconds or case.latency else 1)
        ours = self._run(short, entrant, checking=True)
        if entrant.twin is None or entrant.share in ("order", "all"):
            return False
        twin = entrant.twin.but("", **self.settings.of(case, entrant))
        twin = replace(twin, untimed_epochs=entrant.untimed_epochs)
        if ours.digests() != self._run(short, twin, checking=True).digests():
            raise SystemExit(f"{case.title}: the batches of {entrant.name} differ from torch's.")
        return True

    def _run(self, case: Case, entrant: Entrant, checking: bool = False) -> Result:
        files = self.few_files if checking or case.latency else self.files
        size = files.count if case.photos else _IN_MEMORY[case.data][checking]
        extras = self.settings.of(case, entrant) | {"library": entrant.library, "size": size}
        extras |= {name: getattr(case, name) for name in ("data", "photos", "jobs", "seconds")}
        extras |= {"share": entrant.share, "untimed_epochs": entrant.untimed_epochs}
        common = {"batch_size": case.batch_size, "digest": checking, "extras": extras}
        potluck = entrant.library == "potluck"
        specs = [JobSpec(files.folder, potluck, seed, case.epochs, **common) for seed in range(case.jobs)]
        result = run_cold(self.group, files, entrant.pool, specs)
        _check_counts(entrant, result, size)
        return result


def _check_counts(entrant: Entrant, result: Result, size: int) -> None:
    for timings in result.timings:
        for first, rest in zip(timings[::2], timings[1::2], strict=True):
            if (count := first.samples + rest.samples) != size:
                raise SystemExit(f"{entrant.name} gave {count:,} samples in an epoch of {size:,}.")
