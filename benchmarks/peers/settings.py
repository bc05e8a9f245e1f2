"""Each peer's threads, workers and prefetch: stored as JSON by case and loader, and found by a search."""

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.cases import Case, Entrant, Setting
from potluck.machine.cpus import allowed_cpus

DEFAULT = Path(__file__).with_name("settings.json")  # Searched on two cores.


def choices(case: Case, entrant: Entrant) -> dict[str, list[Any]]:
    """The values to try. The first is used until a search has run."""
    cores = max(1, len(allowed_cpus()) // case.jobs)
    counts = sorted({cores, cores + 1, 2 * cores})
    if entrant.library == "torch":
        inputs = ["decode_image"] * case.photos + ["ToImage", "pillow"]
        knobs = {"workers": counts + [0] * (cores == 1), "prefetch": [2, 4]}
        return ({"input": inputs} if entrant.options["transforms"] == "v2" else {}) | knobs
    return {
        "dali": {"threads": counts, "prefetch": [2, 1, 4], "mmap": [True, False]},
        "spdl": {"task": ["batch", "image"], "threads": counts, "prefetch": [2, 4]},
        "grain": {"threads": [*counts, 16, 0], "prefetch": [100, 500], "workers": [0, cores]},
    }.get(entrant.library, {})


class Settings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored = json.loads((path if path.exists() else DEFAULT).read_text())

    def of(self, case: Case, entrant: Entrant) -> Setting:
        """Potluck is not searched: it has its twin's code, a worker a core and the default prefetch."""
        if entrant.twin:
            return (
                self.of(case, entrant.twin)
                | {"workers": len(allowed_cpus()), "prefetch": 2}
                | entrant.options
            )
        first = {knob: values[0] for knob, values in choices(case, entrant).items()}
        return first | self._stored.get(case.settings, {}).get(entrant.kind, {}) | entrant.options

    def search(
        self, case: Case, entrant: Entrant, rates: Callable[[Sequence[Entrant]], list[list[float]]]
    ) -> None:
        """One knob at a time, with the others at their best so far. `rates` has each entrant's repeats."""
        for knob, values in choices(case, entrant).items():
            rivals = [entrant.but("", **{knob: value}) for value in values]
            medians = [statistics.median(repeats) for repeats in rates(rivals)]
            best = values[medians.index(max(medians))]
            found = ", ".join(f"{value} {rate:,.0f}/s" for value, rate in zip(values, medians, strict=True))
            print(f"  {entrant.name}, {knob}: {found}", flush=True)
            self._stored.setdefault(case.settings, {}).setdefault(entrant.kind, {})[knob] = best
            self._path.write_text(json.dumps(self._stored, indent=2) + "\n")
