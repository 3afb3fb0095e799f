"""Fitting the coefficients of `prediction.collectives` on published NCCL timings."""

import csv
import gzip
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from optracker.devices import Device, get_device
from optracker.devices.machines import link_ends
from optracker.files import write_atomically
from optracker.prediction.timing import collectives
from optracker.prediction.timing.collectives import (
    Collective,
    Fabric,
    Link,
    Network,
    collective_ms,
    link_kind,
)

_START = Link(start_us=5, hop_us=1, efficiency=0.8, pair_factor=1, chunk_us=10)
_START_NETWORK = Network(hop_us=20, efficiency=0.9, chunk_us=10)
_NOISE = 0.1  # errors beyond this count linearly, not squared
_PULL = 0.01  # towards the start, which holds a coefficient that no row speaks of

# What the adapters of one node carry in one direction, as each machine is specified.
NETWORK_GB_PER_S = {
    "Slingshot (ALCF Polaris)": 50,
    "TCP sockets over Slingshot (ALCF Polaris)": 50,
    "Slingshot (CSCS Alps)": 100,
    "Slingshot (NREL Kestrel)": 50,
    "GPUDirect-TCPXO (GCP A3 Mega)": 200,
    "RoCE (GCP A3 Ultra)": 400,
    "EFA, 32 adapters a node (AWS p5)": 400,
    "EFA v4, 8 x 400 Gb/s (AWS p6-b200)": 400,
    "EFA (Hugging Face cluster)": 400,
    "RDMA (OCI BM.GPU.MI300X.8)": 400,
    "RDMA (OCI BM.GPU.B4.8)": 200,
}


class Row(NamedTuple):
    source: str
    device: Device
    collective: Collective
    gpus: int
    nodes: int
    size_bytes: int
    ms: float
    network: str = ""

    def predicted_ms(self, fabric: Fabric) -> float:
        layout = (self.device, self.gpus, self.nodes)
        return collective_ms(self.collective, self.size_bytes, *layout, fabric)

    @property
    def is_fitted(self) -> bool:
        """Sockets are bound by the host. nanotron's cluster is a check of the LLM steps."""
        return self.source != "nanotron" and not self.network.startswith("TCP")


def refit(measurements: Path) -> None:
    fabric = fit(read_rows(measurements))
    stored = {
        "direct_share": fit_direct_share(read_all_to_all(measurements), fabric),
        "links": {kind: link._asdict() for kind, link in sorted(fabric.links.items())},
        "network": fabric.network._asdict(),
    }
    write_atomically(collectives.PATH, json.dumps(stored, indent=2) + "\n")
    collectives.shipped_fabric.cache_clear()


def read_rows(measurements: Path) -> list[Row]:
    """All but two sets. The L40S's 2 GB/s on eight GPUs is the mark of a faulty host, and Vidur
    does not say what network its two nodes had."""
    with gzip.open(measurements / "ops" / "collectives.csv.gz", "rt", newline="") as file:
        inside = [row for row in map(_row, csv.DictReader(file)) if row.nodes == 1]
    with (measurements / "ops" / "collectives_multi_node.csv").open(newline="") as file:
        across = list(map(_row, csv.DictReader(file)))
    return [row for row in inside if row.device.name != "L40S"] + across


def read_all_to_all(measurements: Path) -> list[Row]:
    """All but those of the faulty L40S host, and of the Grace boards that the catalogue lacks."""
    with gzip.open(measurements / "ops" / "all_to_all.csv.gz", "rt", newline="") as file:
        records = list(csv.DictReader(file))
    return [_row(each) for each in records if not each["gpu"].split()[1].startswith(("L40S", "GB"))]


def _row(record: Mapping[str, str]) -> Row:
    _, device = link_ends(get_device(record["gpu"]))  # benchmark hosts have all their lanes
    network = record.get("network", "")
    gpus, in_node = int(record["gpus"]), int(record["gpus_per_node"])
    if network:
        device = replace(device, gpus_per_node=in_node, network_gb_per_s=NETWORK_GB_PER_S[network])
    layout = (cast(Collective, record["op"]), gpus, math.ceil(gpus / in_node))
    return Row(
        record["source"], device, *layout, int(record["bytes"]), float(record["ms"]), network
    )


def fit(rows: Sequence[Row]) -> Fabric:
    by_kind = defaultdict(list)
    for row in rows:
        if row.nodes == 1:
            by_kind[link_kind(row.device)].append(row)
    links = {kind: _fit_link(kind, _thinned(timed)) for kind, timed in by_kind.items()}
    return Fabric(links, fit_network([row for row in rows if row.nodes > 1], links))


def fit_network(rows: Sequence[Row], links: Mapping[str, Link]) -> Network:
    sample = [row for row in rows if row.is_fitted]
    return Network(*_solve(lambda v: _errors(sample, Fabric(links, Network(*v))), _START_NETWORK))


def fit_direct_share(rows: Sequence[Row], fabric: Fabric) -> float:
    return _solve(lambda v: _errors(rows, fabric._replace(direct_share=v[0])), [1.0])[0]


def _fit_link(kind: str, rows: Sequence[Row]) -> Link:
    return Link(*_solve(lambda v: _errors(rows, Fabric({kind: Link(*v)}, _START_NETWORK)), _START))


def _thinned(rows: Iterable[Row]) -> list[Row]:
    """The median row of each doubling of size, so that a dense sweep does not outvote the rest."""
    octaves = defaultdict(list)
    for row in rows:
        octaves[row[:5], row.size_bytes.bit_length()].append(row)
    return [
        sorted(octave, key=lambda row: row.ms / row.size_bytes)[len(octave) // 2]
        for octave in octaves.values()
    ]


def _errors(rows: Sequence[Row], fabric: Fabric) -> list[float]:
    return [math.log(row.predicted_ms(fabric) / row.ms) for row in rows]


def _solve(errors: Callable[[list[float]], list[float]], start: Sequence[float]) -> list[float]:
    from scipy.optimize import least_squares

    def values(logs: Iterable[float]) -> list[float]:
        return [first * math.exp(log) for first, log in zip(start, logs, strict=True)]

    def residuals(logs: Sequence[float]) -> list[float]:
        return errors(values(logs)) + [_PULL * log for log in logs]

    solution = least_squares(
        residuals, [0] * len(start), bounds=(-5, 5), loss="soft_l1", f_scale=_NOISE
    )
    return [float(f"{value:.3g}") for value in values(solution.x)]
