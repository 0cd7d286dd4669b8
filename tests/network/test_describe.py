"""The printed plan and its drawing."""

import re

import numpy as np

from distops import Network


def rows(engine):
    return [" ".join(line.split()) for line in str(engine).splitlines()]


def test_steps_show_shapes_and_bytes():
    net = Network()
    x = net.add_input("x", "float32", (-1, 768))
    w = net.add_constant((768, 512), np.ones((768, 512), "float32"))
    total = net.add_dist_collective(
        net.add_matrix_multiply(x, "none", w, "none"), "reduce", "sum", 0
    )
    net.mark_output(net.add_softmax(net.add_shuffle(total)), "y")
    *_, product, exchange, view, _, _, totals = rows(net.build())
    assert "float32 (-1, 512) 3 KiB*n + 1.5 MiB -> 2 KiB*n matrix_multiply" in product
    assert "2 KiB*n -> 2 KiB*n REDUCE SUM" in exchange
    assert "(-1, 512) view shuffle" in view
    assert totals == "Steps: 4. Exchanges: 1, of 2 KiB*n. Buffers: 2."


def test_a_large_model_has_short_rows_and_one_for_its_constants():
    net = Network()
    x = net.add_input("a long name " * 20, "float32", (4, 16))
    for at in range(500):
        x = net.add_elementwise(x, net.add_constant((16,), np.full(16, at, "float32")), "sum")
    net.mark_output(x, "two\nlines")
    engine = net.build()
    assert rows(engine)[2] == "constants 500 tensors 31.2 KiB"
    assert len(rows(engine)) == 5 + 32
    assert "and 14 more" in rows(engine)[-3]
    assert str(engine).splitlines()[-3].index("fused") < 100


def test_a_drawing_has_every_edge_and_escapes_names():
    net = Network()
    x = net.add_input('say "hi" & \\', "int32", (-1, 2))
    total = net.add_dist_collective(x, "all_reduce", "sum")
    net.mark_output(net.add_matrix_multiply(total, "none", x, "transpose"), "two\nlines")
    dot = net.build().to_dot()
    assert r'label="say \"hi\" &amp; \\"]' in dot
    assert r"""label="'two\\nlines'"]""" in dot
    edges = re.findall(r'(\w+) -> (\w+) \[label="int32 \(-1, (.*)\)"\]', dot)
    assert edges == [("t0", "s1", "2"), ("s1", "s2", "2"), ("t0", "s2", "2"), ("s2", "o0", "-1")]
