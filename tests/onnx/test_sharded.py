"""Models sharded by Polygraphy itself, run by launch/run_onnx.py, and DistCollective's forms."""

import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import pytest
import run_onnx
from support import gpu
from support.onnx_models import assert_close, parse, random, reference

from distops import Network
from distops.comm.world import solo

JOB = Path(__file__).parents[2] / "launch" / "run_onnx.py"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:polygraphy")

ATTENTION = """(float[8,2,16] x) => (float[8,2,16] y) {
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    q4 = Reshape(q, heads)
    k4 = Reshape(k, heads)
    v4 = Reshape(v, heads)
    qt = Transpose <perm = [1, 2, 0, 3]> (q4)
    kt = Transpose <perm = [1, 2, 3, 0]> (k4)
    vt = Transpose <perm = [1, 2, 0, 3]> (v4)
    scores = MatMul(qt, kt)
    shares = Softmax(scores)
    mixed = MatMul(shares, vt)
    back = Transpose <perm = [2, 0, 1, 3]> (mixed)
    joined = Reshape(back, flat)
    attended = MatMul(joined, wo)
    gate = MatMul(attended, wgate)
    opened = Sigmoid(gate)
    silu = Mul(gate, opened)
    up = MatMul(attended, wup)
    hidden = Mul(silu, up)
    down = MatMul(hidden, wdown)
    y = Add(attended, down)
}"""
SHAPES = dict.fromkeys(["wq", "wk", "wv", "wo"], (16, 16))
SHAPES |= {"wgate": (16, 32), "wup": (16, 32), "wdown": (32, 16)}


INPUTS = {"x": random(8, 2, 16)}


def write_block(folder):
    """Write block.onnx and inputs.npz, and return what onnxruntime gives for them."""
    weights = {name: random(*SHAPES[name], seed=at) / 4 for at, name in enumerate(SHAPES)}
    model = parse(ATTENTION, heads=[0, 0, 4, 4], flat=[0, 0, 16], **weights)
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "block.onnx")
    np.savez(folder / "inputs.npz", **INPUTS)
    return reference(model, INPUTS)


def shard(folder, ranks, *flags):
    """Run Polygraphy's command, in this process to spare another import of onnx."""
    from polygraphy.tools._main import main

    words = ["multi-device", "shard", folder / "block.onnx", "--one-shot", "--nb-rank", ranks]
    assert main([str(word) for word in (*words, *flags, "-o", folder / "out.onnx")]) == 0


def job(folder, ranks, *arguments):
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), JOB, *arguments]
    env = os.environ | gpu.environment()
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)


def collectives(path):
    nodes = onnx.load(path).graph.node
    return sorted(a.s for node in nodes for a in node.attribute if a.name == "collective_operation")


def check_block_against_onnxruntime(comm, tmp_path):
    expected = None
    if comm.rank == 0:
        expected = write_block(tmp_path)
        shard(tmp_path, comm.size, "--k-idx", 3, "--v-idx", 2)
        shard(tmp_path, comm.size, "--parallelism", "TP")
    expected = comm.allgather_object(expected)[0]
    forms = {
        "out.onnx": [*[b"all_gather"] * 3, b"reduce_scatter"],
        f"out_tp{comm.size}_rank{comm.rank}.onnx": [b"all_reduce"],
    }
    for name, operations in forms.items():
        assert collectives(tmp_path / name) == operations
        # Polygraphy renames an output that it gathers.
        (y,) = Network.from_onnx(tmp_path / name).build(comm).run(INPUTS).values()
        assert_close({"y": y}, expected)


def check_every_form_of_the_node(comm):
    rank, size = comm.rank, comm.size
    xs = np.arange(2 * size * size, dtype=np.float32).reshape(size, size, 2) ** 2
    joined, last = xs.reshape(-1, 2), size - 1
    forms = {
        # As early Polygraphy writes it, and as the current one does.
        '"all_gather", reduce_op = "sum", root = -1, group_size = 0': joined,
        f'"all_gather", reduce_op = "none", root = -1, group_size = 0, nb_rank = {size}': joined,
        '"reduce_scatter", reduce_op = "max", root = -1': xs.max(0)[[rank]],
        f'"all_reduce", reduce_op = "sum", group_size = {size}': xs.sum(0),
        f'"all_gather", groups = [{last}, 0], group_size = 2': (
            np.concatenate([xs[last], xs[0]]) if rank in (0, last) else xs[rank]
        ),
        '"broadcast"': xs[0],
        '"reduce", reduce_op = "min", root = 1': xs.min(0) * (rank == 1),
        '"gather", root = 1': joined * (rank == 1),
        '"scatter", root = 1': xs[1, [rank]],
        '"all_to_all"': xs[:, rank],
    }
    for attributes, wanted in forms.items():
        model = parse(f"""(float[N,2] x) => (float[M,2] y) {{
            y = DistCollective <collective_operation = {attributes}> (x) }}""")
        y = Network.from_onnx(model).build(comm).run({"x": xs[rank]})["y"]
        np.testing.assert_array_equal(y, wanted, attributes, strict=True)


@pytest.mark.ranks(2, 4, timeout=120)
def test_sharded_models(comm, tmp_path):
    # One test, because every new rank takes a second to import onnx.
    check_block_against_onnxruntime(comm, tmp_path)
    check_every_form_of_the_node(comm)


@pytest.mark.parametrize(
    ("model", "device"),
    [("out.onnx", "cpu"), pytest.param("out_tp2_rank0.onnx", "cuda", marks=pytest.mark.gpu)],
)
def test_the_job_gives_each_rank_its_own_file(tmp_path, model, device):
    expected = write_block(tmp_path)
    shard(tmp_path, 2, "--parallelism", "TP")
    done = job(tmp_path, 2, model, "inputs.npz", "-o", "y{rank}.npz", "--device", device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == "y: float32 (8, 2, 16)\n"
    assert "no collectives" not in done.stderr
    for rank in range(2):
        with np.load(tmp_path / f"y{rank}.npz") as outputs:
            assert_close(dict(outputs), expected)


def test_the_job_refuses_a_set_for_another_number_of_ranks():
    with pytest.raises(ValueError, match=r"is for 4 ranks, not 1\. Pass -n 4\."):
        run_onnx.own_model("out_tp4_rank0.onnx", 0, 1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_job_names_a_damaged_file(tmp_path, save):
    save(path := tmp_path / "inputs.npz", **INPUTS)
    whole = path.read_bytes()
    path.write_bytes(whole[:56] + b"\xff" * 14 + whole[70:])
    with pytest.raises(ValueError, match=r"inputs\.npz cannot be read"):
        run_onnx.read_arrays(path)


def test_the_job_saves_outputs_of_any_name(tmp_path):
    names = ["file", "allow_pickle", "/head/Add:0"]
    outputs = {name: np.arange(3.0) + number for number, name in enumerate(names)}
    run_onnx.write_arrays(tmp_path / "out", outputs)
    np.testing.assert_equal(run_onnx.read_arrays(tmp_path / "out"), outputs)


def test_the_job_takes_bfloat16_as_numpy_can_save_it(tmp_path, monkeypatch):
    model = parse("(bfloat16[2] a, bfloat16[2] b) => (bfloat16[2] y) { y = Sub(a, b) }")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["run_onnx.py", "model.onnx", "in.npz", "-o", "out.npz"])
    onnx.save(model, "model.onnx")
    np.savez("in.npz", a=np.array([1.5, -3], "bfloat16"), b=np.float32([0.25, 8]))
    np.savez("out.npz", earlier=0)
    run_onnx.run(solo(), run_onnx.parse_arguments())
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], np.float32([1.25, -11]), strict=True)


def test_the_job_names_the_rank_with_a_bad_file(tmp_path):
    write_block(tmp_path)
    (tmp_path / "inputs.npz").rename(tmp_path / "inputs0.npz")
    (tmp_path / "inputs1.npz").write_text("1, 2, 3")
    done = job(tmp_path, 2, "block.onnx", "inputs{rank}.npz")
    assert done.returncode == 1
    assert "rank 1: inputs1.npz is not a whole .npz file" in done.stderr
    assert "Traceback" not in done.stderr


# As in BERT and GPT-2, a mask comes before the Softmax, and the MLP has no gate.
UNSPLIT = """(float[8,16] x, float[8,8] mask) => (float[8,16] y) {
    [q] q = MatMul(x, w)
    [k] k = Transpose(x)
    [scores] scores = MatMul(q, k)
    [masked] masked = Add(scores, mask)
    [shares] shares = Softmax(masked)
    [mixed] mixed = MatMul(shares, x)
    [up] up = MatMul(mixed, w)
    [hidden] hidden = Erf(up)
    [down] y = MatMul(hidden, w)
}"""


def test_the_job_says_when_polygraphy_found_nothing_to_split(tmp_path):
    onnx.save(parse(UNSPLIT, w=random(16, 16)), tmp_path / "block.onnx")
    np.savez(tmp_path / "inputs.npz", x=random(8, 16), mask=random(8, 8))
    shard(tmp_path, 2, "--k-idx", 1, "--v-idx", 0)
    shard(tmp_path, 2, "--parallelism", "TP")
    assert collectives(tmp_path / "out.onnx") == collectives(tmp_path / "out_tp2_rank0.onnx") == []
    done = job(tmp_path, 2, "out_tp2_rank0.onnx", "inputs.npz")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("no collectives, so each of the 2 ranks does all the work") == 1


@pytest.mark.parametrize("output", ["model.onnx", "in.npz", "link.npz", "model.zip", "no/y.npz"])
def test_the_job_refuses_an_output_before_it_reads_the_model(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["run_onnx.py", "model.onnx", "in.npz", "-o", output])
    Path("model.onnx").write_text("reading this would raise ValueError")
    np.savez("in.npz", **INPUTS)
    Path("link.npz").symlink_to("in.npz")
    with ZipFile("model.zip", "w") as archive:
        archive.write("model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OSError, match=f"-o cannot use '{output}'"):
        run_onnx.run(solo(), run_onnx.parse_arguments())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_rank_writes_if_one_would_overwrite_the_inputs_of_another(tmp_path):
    write_block(tmp_path)
    (tmp_path / "inputs.npz").rename(tmp_path / "x01.npz")
    inputs = (tmp_path / "x01.npz").read_bytes()
    (tmp_path / "x11.npz").write_bytes(inputs)
    done = job(tmp_path, 2, "block.onnx", "x{rank}1.npz", "-o", "x0{rank}.npz")
    assert done.returncode == 1 and "rank 1: -o cannot use 'x01.npz'" in done.stderr
    assert (tmp_path / "x01.npz").read_bytes() == inputs and not (tmp_path / "x00.npz").exists()
