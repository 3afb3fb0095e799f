"""How well communication is predicted, on rows that the fit did not see.

python benchmarks/collectives.py MEASUREMENTS
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from fitting.fit_collectives import (
    Row,
    fit,
    fit_direct_share,
    fit_network,
    read_all_to_all,
    read_rows,
)
from optracker.prediction.timing.collectives import Fabric, link_kind, shipped_fabric

_SMALLEST_BYTES = 10**6
_SMALLEST_ACROSS_BYTES = 16 * 10**6


def _errors(rows: Sequence[Row], fabric: Fabric) -> list[float]:
    large = (row for row in rows if row.size_bytes >= _SMALLEST_BYTES)
    return [abs(row.predicted_ms(fabric) / row.ms - 1) for row in large]


def within_a_node(rows: Sequence[Row]) -> dict[tuple[str, str], float]:
    """The median error by source and GPU. Each GPU count is predicted by a fit on the others."""
    inside = [row for row in rows if row.nodes == 1]
    errors = defaultdict(list)
    for count in sorted({row.gpus for row in inside}):
        fabric = fit([row for row in inside if row.gpus != count])
        for row in inside:
            if row.gpus == count:
                errors[row.source, row.device.name] += _errors([row], fabric)
    return {group: median(values) for group, values in sorted(errors.items())}


def all_to_all(rows: Sequence[Row]) -> dict[str, list[float]]:
    """The errors by GPU. Each is predicted by a fit on the all-to-alls of other kinds of link."""
    rings, errors = shipped_fabric(), defaultdict(list)
    for kind in sorted({link_kind(row.device) for row in rows}):
        others = [row for row in rows if link_kind(row.device) != kind]
        fabric = rings._replace(direct_share=fit_direct_share(others, rings))
        for row in rows:
            if link_kind(row.device) == kind:
                errors[row.device.name] += _errors([row], fabric)
    return errors


def across_nodes(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Signed errors by network. Each is predicted by a fit on the other sources' clusters."""
    links = fit([row for row in rows if row.nodes == 1]).links
    across = [row for row in rows if row.nodes > 1]
    errors = defaultdict(list)
    for source in sorted({row.source for row in across}):
        fabric = Fabric(links, fit_network([row for row in across if row.source != source], links))
        for row in across:
            if row.source == source and row.size_bytes >= _SMALLEST_ACROSS_BYTES:
                errors[row.network].append(row.predicted_ms(fabric) / row.ms - 1)
    return errors


def report(measurements: Path) -> None:
    rows = read_rows(measurements)
    medians = within_a_node(rows)
    print("\nCollectives within a node, 1 MB and up, each GPU count left out (median error)")
    for (source, gpu), error in medians.items():
        print(f"  {source:<16}{gpu:<22}{error:7.1%}")
    print(f"  {'mean':<38}{fmean(medians.values()):7.1%}")

    print("\nAll-to-all within a node, 1 MB and up, each kind of link left out (median error)")
    by_gpu = all_to_all(read_all_to_all(measurements))
    by_gpu["all"] = [error for errors in by_gpu.values() for error in errors]
    for gpu, errors in by_gpu.items():
        print(f"  {gpu:<38}{median(errors):7.1%}")

    print("\nAcross nodes, 16 MB and up, each source left out (rows, median error and bias)")
    by_network = across_nodes(rows)
    by_network["all"] = [error for errors in by_network.values() for error in errors]
    for network, errors in by_network.items():
        print(
            f"  {network:<44}{len(errors):4}{median(map(abs, errors)):7.1%}{median(errors):+7.0%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path)
    report(parser.parse_args().measurements)
