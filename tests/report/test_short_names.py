"""Shortened names of modules."""

import pytest
from rich.cells import cell_len

from optracker.report.names import shortened_names

TOWERS = ["model.vision.layers.[0-11].mlp.fc1", "model.text.layers.[0-11].mlp.fc1"]


@pytest.mark.parametrize(
    ("names", "cells", "expected"),
    [
        (TOWERS, 40, TOWERS),
        (["layers.0.post_attention_layernorm"], 24, ["post_attention_layernorm"]),
        (TOWERS, 20, ["...vision...mlp.fc1", "...text...mlp.fc1"]),
        (
            ["net.layer1.0.conv2", "net.layer2.0.conv2"],
            17,
            ["...layer1.0.conv2", "...layer2.0.conv2"],
        ),
        (
            ["encoder.blocks.[0,2..30].attn", "(optimizer)"],
            18,
            ["...[0,2..30].attn", "(optimizer)"],
        ),
    ],
)
def test_names_keep_the_parts_that_tell_them_apart(names, cells, expected):
    assert shortened_names(names, cells) == expected


def test_names_fit_and_differ_where_there_is_room():
    names = [
        f"unet.{way}_blocks.{n}.attentions.{m}.to_q"
        for way in ("up", "down")
        for n in "01"
        for m in "01"
    ]
    assert len(set(shortened_names(names, 28))) == len(names)
    for cells in range(5, 40):
        shown = shortened_names([*names, "模型" * 30, "a\x1b[2J.b", ""], cells)
        assert all(cell_len(name) <= cells and name.isprintable() for name in shown)
