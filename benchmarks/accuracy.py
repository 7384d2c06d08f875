"""Errors of the cost models against published GPU timings, on the rows that the presets were not fitted to.

Exit status: 0 every target is met, 1 one is missed, 2 bad input.
"""

import argparse
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from fit_constants import as_toml, fit
from measured_rows import Measurement, predictions, read_measurements

from cost_models import load_cluster

TARGETS = {"matmul": 0.10, "attention": 0.10, "collectives of 1 MiB and more": 0.15, "smaller collectives": None}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds kernels.csv and collectives.csv")
    parser.add_argument("--fit", action="store_true", help="fit to the other rows, and print the presets' constants")
    options = parser.parse_args()
    try:
        measurements = read_measurements(options.folder)
    except KeyError as error:
        parser.error(f"a file in {options.folder} lacks the column, or names the unknown GPU or dtype, {error}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the measurements in {options.folder}: {error}")
    if not options.fit:
        return 0 if report([measurement for measurement in measurements if measurement.held_out]) else 1
    for preset, rows in by_preset(measurements).items():
        print(f"# {preset}\n{as_toml(fit(load_cluster(preset), rows))}\n")
    return 0


def by_preset(measurements: list[Measurement]) -> dict[str, list[Measurement]]:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.preset].append(measurement)
    return groups


def report(measurements: list[Measurement]) -> bool:
    """Prints a Markdown table, and says whether every target is met."""
    errors: dict[str, dict[str, list[float]]] = {family: defaultdict(list) for family in TARGETS}
    for preset, rows in by_preset(measurements).items():
        for row, predicted in zip(rows, predictions(load_cluster(preset), rows), strict=True):
            errors[row.family][row.subset].append(predicted / row.seconds - 1)

    print("| Held-out rows | Count | Median error | 90th percentile | Median bias | Target |")
    print("|---|--:|--:|--:|--:|---|")
    all_met = True
    for family, target in TARGETS.items():
        together = [error for subset in errors[family].values() for error in subset]
        met = target is None or (bool(together) and statistics.median(map(abs, together)) <= target)
        all_met &= met
        verdict = "" if target is None else f"{target:.0%}: {'met' if met else 'MISSED'}"
        print(f"| **{family}** | {summary(together)} | {verdict} |")
        for subset in sorted(errors[family]):
            print(f"| {subset} | {summary(errors[family][subset])} | |")
    return all_met


def summary(errors: list[float]) -> str:
    if not errors:
        return "0 | | |"
    sizes = sorted(map(abs, errors))
    high = sizes[math.ceil(0.9 * len(sizes)) - 1]
    return f"{len(errors)} | {statistics.median(sizes):.1%} | {high:.1%} | {statistics.median(errors):+.1%}"


if __name__ == "__main__":
    sys.exit(main())
