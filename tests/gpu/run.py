"""Build distops, and run its tests and benchmarks on this host's GPUs, in parts of bounded time.

It needs no make and no network: only the dependencies, in the Python that runs it.
"""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement  # which pytest brings

sys.dont_write_bytecode = True  # of the next import, in the checkout

from parts import GROUPS, PARTS, ROOT, TESTS  # noqa: E402

LIMIT_SECONDS = 450
GRACE_SECONDS = 15  # for pytest to report, and to end its ranks
BUILT_FROM = ("pyproject.toml", "CMakeLists.txt", "distops", "_distops_autoload")
COPIED = ("pyproject.toml", "README.md", "benchmarks", "configs", "docs", "launch", "tests")
STAMP = "built-from"  # holds the sources' digest, and marks a folder that may be overwritten
REPORTING = ("-q", "-ra", "--tb=short", "--durations=5", "-p", "no:cacheprovider")
HAS_CUDA = "import sys, torch; torch.cuda.is_available() or sys.exit('no CUDA')"


class Outcome(NamedTuple):
    verdict: str  # passed, left out, FAILED or CUT
    details: str = ""


class Site:
    """A folder that has the tests, and the environment in which they find distops."""

    def __init__(self, folder, on_double, limit):
        self.folder, self.on_double, self.limit = folder, on_double, limit
        self.environment = os.environ | {
            "DISTOPS_TEST_GPU": "double" if on_double else "1",
            "PYTHONUNBUFFERED": "1",
        }
        if on_double:
            self.prepend("PYTHONPATH", folder / "tests" / "doubles")

    def prepend(self, variable, path):
        paths = filter(None, [str(path), self.environment.get(variable)])
        self.environment[variable] = os.pathsep.join(paths)

    def run(self, arguments):
        """Return Python's exit code, or None if it ran into the limit."""
        print("python", shlex.join(arguments), flush=True)
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=self.folder, env=self.environment, process_group=0
        )
        try:
            return process.wait(self.limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(GRACE_SECONDS)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def complaint(self, code, *arguments):
        """Return the last line that `code` fails with, or None."""
        done = subprocess.run(
            [sys.executable, "-c", code, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        return done.stderr.strip().rpartition("\n")[2] if done.returncode else None


def digest_of_sources():
    digest = hashlib.sha256(f"{sys.executable} {sys.version}".encode())
    for name in BUILT_FROM:
        for path in [ROOT / name, *sorted((ROOT / name).rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(bytes(path.relative_to(ROOT)) + path.read_bytes())
    return digest.hexdigest()


def build(site):
    """Install distops beside a copy of the tests, where the checkout's own cannot shadow it."""
    folder, digest = site.folder, digest_of_sources()
    (stamp := folder / STAMP).parent.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    for name in COPIED:
        if (ROOT / name).is_dir():
            shutil.rmtree(folder / name, ignore_errors=True)
            shutil.copytree(ROOT / name, folder / name)
        else:
            shutil.copy(ROOT / name, folder)
    site.prepend("PYTHONPATH", folder)  # where pytest also finds the plugin's entry point
    site.prepend("PATH", Path(sys.executable).parent)  # for CMake and Ninja from wheels
    site.environment.setdefault("CUPY_CACHE_DIR", str(folder / "kernels"))
    is_reused = stamp.read_text() == digest
    if not is_reused:
        stamp.write_text("")
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
        places = ["--upgrade", f"--target={folder}", f"--config-settings=build-dir={folder}/core"]
        code = site.run(["-m", "pip", "install", *offline, *places, str(ROOT)])
        if code is None:
            return Outcome("CUT", "The next run goes on from the files that were compiled.")
        if code:
            return Outcome("FAILED", f"pip exited with {code}.")
        stamp.write_text(digest)
    check = "import sys, distops as d; d.__file__.startswith(sys.argv[1]) or sys.exit(d.__file__)"
    if complaint := site.complaint(check, str(folder)):
        return Outcome(
            "FAILED",
            f"`import distops` does not give this build: {complaint}. An editable install comes "
            "first: uninstall it, or test it with --installed.",
        )
    return Outcome("passed", "reused" * is_reused)


def lack(site, needs):
    """Return why this host cannot run a part that has the requirement `needs`, or None."""
    wanted = Requirement(needs)
    try:
        found = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        return f"{wanted.name} is not installed."
    if not wanted.specifier.contains(found, prereleases=True):
        return f"It needs {needs}, and this is {found}."
    # A PyTorch that fails to import is no absent prerequisite, so the tests report that.
    if wanted.name == "torch" and not site.on_double and site.complaint(HAS_CUDA) == "no CUDA":
        return f"PyTorch {found} has no CUDA."
    return None


def run_part(site, name, pytest_options, is_named):
    part = PARTS[name]
    if reason := part.needs and lack(site, part.needs):
        return Outcome("FAILED" if is_named else "left out", reason)
    arguments = part.arguments(site.on_double)
    if name not in TESTS:
        code = site.run(arguments)
        if code is None:
            return Outcome("CUT", "Its table lacks the later rows.")
        return Outcome("FAILED", f"It exited with {code}.") if code else Outcome("passed")
    with tempfile.NamedTemporaryFile("r") as progress:
        noting = ["-p", "support.progress", f"--progress={progress.name}"]
        code = site.run([*arguments, *REPORTING, *noting, *pytest_options])
        states = {test: state for line in progress for test, state in json.loads(line).items()}
    return judge(code, states)


def judge(code, states):
    """Return the outcome of a pytest that exited with `code`, and left its tests in `states`."""
    counts = Counter(states.values())
    lines = [", ".join(f"{count} {state}" for state, count in counts.most_common()) or "no tests"]
    for wanted in ("failed", "unfinished"):
        lines += [f"{wanted}: {test}" for test, state in states.items() if state == wanted]
    files = Counter(test.partition("::")[0] for test, state in states.items() if state == "not run")
    lines += [f"not run: {count} of {file}" for file, count in files.items()]
    if code is not None and not counts["failed"]:
        if not counts["passed"]:
            lines.append("It ran nothing.")
        if code:
            lines.append(f"pytest exited with {code}.")
    verdict = "CUT" if code is None else "FAILED" if code or not counts["passed"] else "passed"
    return Outcome(verdict, "\n    ".join(lines))


def parse():
    parser = ArgumentParser(description=__doc__, epilog="What follows -- goes to pytest.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="parts, `tests`, `benchmarks` or `build` (all)")
    add("--list", action="store_true", help="print the parts and their commands")
    add("--double", action="store_true", help="rehearse on the test double, without a GPU")
    add("--installed", action="store_true", help="build nothing: test this Python's distops")
    add("--folder", type=Path, default=ROOT / "build" / "gpu", help="of the build (build/gpu)")
    add("--limit", type=float, default=LIMIT_SECONDS, metavar="S", help="of a part (%(default)s)")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    args = parser.parse_intermixed_args(words[:end])
    known = [*PARTS, *GROUPS, "build"]
    for name in args.parts:
        if name not in known:
            parser.error(f"there is no part {name!r}. Choose from: {' '.join(known)}")
    args.folder = args.folder.resolve()
    if not (args.installed or (args.folder / STAMP).exists()) and any(args.folder.glob("*")):
        parser.error(f"--folder {args.folder} holds other files. Name a new or empty one.")
    return args, words[end + 1 :]


def main():
    args, pytest_options = parse()
    asked = (name for word in args.parts or PARTS for name in GROUPS.get(word, [word]))
    names = [name for name in dict.fromkeys(asked) if name in PARTS]
    if args.list:
        for name in names:
            command = shlex.join(PARTS[name].arguments(args.double))
            print(f"{name}: {PARTS[name].about}\n    python {command}")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part is ended too
    site = Site(ROOT if args.installed else args.folder, args.double, args.limit)
    summary, problems = [], []

    def attempt(name, function, *arguments):
        print(f"\n==== {name}", flush=True)
        start = time.monotonic()
        verdict, details = function(site, *arguments)
        summary.append(f"{name:16}{verdict:9}{time.monotonic() - start:4.0f} s  {details}".rstrip())
        print(summary[-1], flush=True)
        if verdict in ("FAILED", "CUT"):
            problems.append(name)

    if not args.installed:
        attempt("build", build)
    if not problems and names:
        if complaint := site.complaint("from distops import cuda; cuda.load('this run')"):
            return f"{complaint} To rehearse without one, pass --double."
        for name in names:
            attempt(name, run_part, name, pytest_options, name in args.parts)
    print("\n==== On the double" if args.double else "\n==== Summary", *summary, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
