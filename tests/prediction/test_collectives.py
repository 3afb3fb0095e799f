from dataclasses import replace
from statistics import fmean, median

import pytest

from fitting.fit_collectives import fit, fit_direct_share, read_all_to_all, read_rows
from optracker import get_device
from optracker.devices import catalogue
from optracker.prediction.timing.collectives import (
    Fabric,
    Link,
    Network,
    collective_ms,
    shipped_fabric,
)

IDEAL = Link(start_us=0, hop_us=0, efficiency=1, pair_factor=1, chunk_us=0)
H100 = replace(get_device("H100"), network_gb_per_s=400)


def ideal_ms(collective, device, gpus, nodes=1):
    fabric = Fabric({"nvlink 3": IDEAL, "nvlink 4": IDEAL}, Network(0, 0.9, 0))
    return collective_ms(collective, 10**9, device, gpus, nodes, fabric)


def test_a_ring_moves_all_but_one_shard_once_or_twice():
    assert ideal_ms("all_gather", H100, 8) == pytest.approx(7 / 8 / 450 * 1e3)
    assert ideal_ms("reduce_scatter", H100, 4) == pytest.approx(3 / 4 / 450 * 1e3)
    assert ideal_ms("all_reduce", H100, 8) == pytest.approx(2 * 7 / 8 / 450 * 1e3)
    assert ideal_ms("all_reduce", H100, 1) == 0


def test_two_gpus_of_a_mesh_have_one_link_of_seven():
    assert ideal_ms("all_reduce", get_device("MI300X"), 2) == pytest.approx(1e3 / 64)


def test_across_nodes_the_slower_link_decides():
    ethernet = replace(H100, network_gb_per_s=1.25)
    assert ideal_ms("all_reduce", ethernet, 16, 2) == pytest.approx(1e3 / (0.9 * 1.25))
    assert ideal_ms("all_reduce", H100, 16, 2) == ideal_ms("all_reduce", H100, 8)
    assert ideal_ms("all_reduce", ethernet, 32, 4) == pytest.approx(
        2 * 31 / 32 * 1e3 / (0.9 * 1.25)
    )
    assert ideal_ms("all_gather", ethernet, 32, 4) == pytest.approx(31 / 32 * 1e3 / (0.9 * 1.25))
    # One GPU in each node has one of the node's eight adapters.
    assert ideal_ms("all_reduce", H100, 2, 2) == pytest.approx(1e3 / (0.9 * 50))


def test_an_all_to_all_sends_each_part_to_its_gpu():
    ethernet = replace(H100, network_gb_per_s=1.25)
    assert ideal_ms("all_to_all", H100, 8) == pytest.approx(7 / 8 / 450 * 1e3)
    # Each of a node's eight GPUs sends three quarters of what it holds to other nodes.
    assert ideal_ms("all_to_all", ethernet, 32, 4) == pytest.approx(8 * 0.75e3 / (0.9 * 1.25))


def test_a_send_has_one_link_or_one_adapter_whatever_the_size_of_its_group():
    assert ideal_ms("send", H100, 8) == pytest.approx(1e3 / 450)
    assert ideal_ms("send", H100, 16, 2) == pytest.approx(1e3 / (0.9 * 50))


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather"])
def test_on_every_gpu_more_bytes_and_more_nodes_take_longer(collective):
    for device in catalogue():
        sizes_ms = [collective_ms(collective, 2**power, device, 8) for power in (0, 20, 30)]
        nodes_ms = [collective_ms(collective, 2**25, device, 8 * n, n) for n in (1, 2, 16)]
        assert 0 < sizes_ms[0] < sizes_ms[1] < sizes_ms[2]
        assert nodes_ms[0] < nodes_ms[1] < nodes_ms[2]


@pytest.fixture(scope="module")
def rows(measurements):
    return read_rows(measurements)


def test_the_shipped_coefficients_are_those_of_the_fit(rows):
    fitted, shipped = fit(rows), shipped_fabric()
    assert fitted.network == pytest.approx(shipped.network, rel=0.03)
    for kind, link in shipped.links.items():
        assert fitted.links[kind] == pytest.approx(link, rel=0.03)


def test_a_gpu_count_left_out_is_predicted_within_15_percent(rows):
    from collectives import within_a_node

    medians = within_a_node(rows)
    assert len(medians) == 8
    assert fmean(medians.values()) <= 0.15


def test_a_cluster_left_out_is_predicted_within_25_percent(rows):
    from collectives import across_nodes

    by_network = across_nodes(rows)
    assert len(by_network) == 11
    assert median(abs(error) for errors in by_network.values() for error in errors) <= 0.25


def test_all_to_alls_on_a_link_left_out_are_predicted_within_12_percent(measurements):
    from collectives import all_to_all

    rows, shipped = read_all_to_all(measurements), shipped_fabric()
    assert fit_direct_share(rows, shipped) == pytest.approx(shipped.direct_share, rel=0.03)
    assert median(error for errors in all_to_all(rows).values() for error in errors) <= 0.12
