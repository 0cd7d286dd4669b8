"""The tests and benchmarks for real GPUs, in the parts that run.py runs. The most telling is first.

A part that names a folder takes every file in it that no other part names, so none is missed.
"""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
ON_GPUS = "gpu and not double_only and not mpi"
ON_THE_DOUBLE = "gpu and not mpi"  # whose own tests stand in for those that need a real GPU
HOST_TENSORS = "tests/conformance/test_torch.py"  # takes seconds to import, and has no GPU pass
_MOST_WORKERS = 8


class Tests(NamedTuple):
    about: str
    patterns: str
    needs: str = ""  # a requirement, without which the part is left out
    compiles: bool = False  # most of its time goes on NVRTC, so cores help

    def paths(self):
        found = (path for pattern in self.patterns.split() for path in sorted(ROOT.glob(pattern)))
        return [path.relative_to(ROOT) for path in found]

    def arguments(self, on_double):
        own = self.paths()
        others = [path for part in TESTS.values() for path in part.paths() if path not in own]
        taken = [path for path in [*others, Path(HOST_TENSORS)] if path.parent in own]
        workers = min(len(os.sched_getaffinity(0)) // 2, _MOST_WORKERS)
        return [
            *("-m", "pytest", *map(str, own), *(f"--ignore={path}" for path in taken)),
            *("-m", ON_THE_DOUBLE if on_double else ON_GPUS),
            *(["-n", str(workers)] if self.compiles and workers > 1 else []),
        ]


class Benchmark(NamedTuple):
    about: str
    part: str
    tiny: str  # the options that make it short enough for the double
    needs: str = ""

    def arguments(self, on_double):
        return ["-m", "benchmarks.gpu", "--parts", self.part, *self.tiny.split() * on_double]


def _files(folder, names):
    return " ".join(f"tests/{folder}/test_{name}.py" for name in names.split())


PARTS = {
    "nccl": Tests("distops doctor, NCCL and staging", _files("gpu", "doctor nccl staging")),
    "torch": Tests(
        "CUDA tensors, and the PyTorch backend with DDP and FSDP2",
        _files("gpu", "cuda_tensors *torch*"),
        needs="torch",
    ),
    "streams": Tests("streams, failures and the rest of tests/gpu", "tests/gpu"),
    "kernels": Tests("the local kernels", _files("gpu", "kernel_* double_arrays"), compiles=True),
    "bench-allreduce": Benchmark("allreduce beside bare NCCL", "allreduce", "--sizes 1K --calls 2"),
    "bench-kernels": Benchmark(
        "the kernels beside CuPy and PyTorch", "kernels", "--elements 32768 --dtypes float16"
    ),
    "collectives": Tests(
        "the conformance suite's reductions and moves",
        _files("conformance", "arithmetic bfloat16 layouts moves reductions uneven"),
    ),
    "transfers": Tests(
        "its transfers, groups and background calls",
        _files("conformance", "groups races split submit transfers wildcards"),
    ),
    "layers": Tests("networks", f"tests/network {_files('gpu', 'network')}", compiles=True),
    "onnx-rules": Tests(
        "denormals and bad indices in ONNX's operators", _files("onnx", "gpu_rules"), needs="onnx"
    ),
    "commands": Tests(
        "distops bench, the jobs in launch/ and the manual's example",
        f"{_files('gpu', 'bench commands')} tests/test_docs.py",
    ),
    "bench-16bit": Benchmark(
        "16-bit sums beside widening to float32", "16bit", "--sizes 1K --calls 2"
    ),
    "extremes": Tests("the conformance suite's reduce_extreme", _files("conformance", "extreme")),
    "exact": Tests("its reduce_exact", _files("conformance", "exact")),
    "conformance": Tests("the rest of that suite", "tests/conformance"),
    "onnx": Tests(
        "ONNX's own cases", _files("onnx", "node_cases"), needs="onnx>=1.24", compiles=True
    ),
}
TESTS = {name: part for name, part in PARTS.items() if isinstance(part, Tests)}
GROUPS = {"tests": list(TESTS), "benchmarks": [name for name in PARTS if name not in TESTS]}
