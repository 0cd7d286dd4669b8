"""Run a sharded ONNX model on the arrays of an .npz file.

Start it with: distops run -n 2 launch/run_onnx.py sharded.onnx inputs.npz -o outputs.npz
In each path, {rank} stands for the rank's number.
"""

import argparse
import re
import sys
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import devices
import numpy as np
from numpy.typing import NDArray

import distops
from distops.network import Engine
from distops.outputs import NPZ, check_output, open_output

Arrays = dict[str, NDArray[Any]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for all ranks, or any of Polygraphy's NAME_tpN_rankI.onnx")
    parser.add_argument("inputs", help="an .npz file with an array for each input, by name")
    parser.add_argument("-o", "--output", help="an .npz file for rank 0's outputs, or each rank's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="(%(default)s)")
    return parser.parse_args()


def own_path(pattern: str, rank: int) -> Path:
    return Path(pattern.replace("{rank}", str(rank)))


def own_model(pattern: str, rank: int, size: int) -> Path:
    """Given `-o NAME.onnx`, Polygraphy's tensor parallelism writes NAME_tpN_rankI.onnx."""
    path = own_path(pattern, rank)
    if part := re.fullmatch(r"(.*)_tp(\d+)_rank\d+", path.stem):
        if int(part[2]) != size:
            raise ValueError(f"{path} is for {part[2]} ranks, not {size}. Pass -n {part[2]}.")
        return path.with_stem(f"{part[1]}_tp{size}_rank{rank}")
    own = path.with_stem(f"{path.stem}_tp{size}_rank{rank}")
    return own if own.exists() and not path.exists() else path


def read_arrays(path: Path) -> Arrays:
    with path.open("rb") as file:
        if not is_zipfile(file):
            raise ValueError(f"{path} is not a whole .npz file. Write it with numpy.savez.")
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (BadZipFile, ValueError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}. Write it with numpy.savez.") from None


def restore_bfloat16(arrays: Arrays, engine: Engine) -> None:
    """The format has no bfloat16: it comes as float32, or as the bare bytes that savez writes."""
    for name, (dtype, _) in engine.inputs.items():
        if dtype.name == "bfloat16" and name in arrays:
            if arrays[name].dtype == "V2":
                arrays[name] = arrays[name].view(dtype)
            elif arrays[name].dtype == "float32":
                arrays[name] = arrays[name].astype(dtype)


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Write an .npz file. numpy.savez would take an array named `file` for its own argument."""
    with open_output(path, NPZ, "-o") as output, ZipFile(output, "w") as archive:
        for name, x in arrays.items():
            # The format has no bfloat16, and float32 holds every such number.
            storable = x.astype("float32") if x.dtype.name == "bfloat16" else x
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, storable)


def say_if_unsharded(model: Path, size: int) -> None:
    from distops.network.onnx.model import has_collectives  # from_onnx has found onnx by now

    if not has_collectives(model):
        print(
            f"run_onnx: {model} has no collectives, so each of the {size} ranks does all the work. "
            "Use one rank, or a sharded model. docs/onnx.md says which ones Polygraphy splits.",
            file=sys.stderr,
        )


def run(comm: distops.Communicator, args: argparse.Namespace) -> None:
    saves = args.output and (comm.rank == 0 or "{rank}" in args.output)
    if saves:  # `build` holds the other ranks back until each has checked its file
        every_input = {own_path(args.inputs, rank) for rank in range(comm.size)}
        check_output(own_path(args.output, comm.rank), NPZ, "-o", inputs=every_input)
    device = devices.gpu(comm) if args.device == "cuda" else devices.HOST
    inputs = read_arrays(own_path(args.inputs, comm.rank))  # first, as the model is slow to load
    model = own_model(args.model, comm.rank, comm.size)
    network = distops.Network.from_onnx(model)
    if comm.rank == 0 and comm.size > 1 and "{rank}" not in args.inputs:
        say_if_unsharded(model, comm.size)
    engine = network.build(comm, device=args.device)
    restore_bfloat16(inputs, engine)
    results = engine.run(inputs)
    outputs = {name: device.get(result) for name, result in results.items()}
    if saves:
        write_arrays(own_path(args.output, comm.rank), outputs)
    if comm.rank == 0:
        for name, output in outputs.items():
            print(f"{name}: {output.dtype} {output.shape}")
            if not args.output:
                print(output)


def main() -> int:
    args = parse_arguments()
    comm = distops.init()
    try:
        run(comm, args)
    except (OSError, ValueError, TypeError, ImportError, distops.DistopsError) as error:
        notes = getattr(error, "__notes__", [])
        print("\n".join([f"run_onnx on rank {comm.rank}: {error}", *notes]), file=sys.stderr)
        comm.abort(1)  # the others may be waiting for this rank
    comm.close()
    return 0


if __name__ == "__main__":
    sys.exit(main())
