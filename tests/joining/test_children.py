"""A rank's children never take its place, and a wrapper's child always does."""

import json
import re
import sys

import pytest

EACH_LAUNCHER = ["ours", pytest.param("mpiexec", marks=pytest.mark.mpi), "agent", "usual"]

# Only rank 1 has children, so one that joined in its place would meet the real rank 0.
FAMILY = """
import multiprocessing
import distops, distops.job

def child(_=None):
    comm = distops.init()
    try:
        outcome = comm.allreduce(1000)
    except distops.DistopsError as error:
        outcome = "refused" if "child of the rank" in str(error) else error
    return f"{comm.rank}/{comm.size} {comm.local_rank}/{comm.local_size} {outcome}"

def have_children(when):
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1, distops.init) as pool:
            say(when, method, pool.apply(child))
    if (pid := os.fork()) == 0:
        say(when, "os.fork", child())
        os._exit(0)
    os.waitpid(pid, 0)
    script = [sys.executable, "-c", "import distops; distops.init()"]
    error = subprocess.run(script, capture_output=True, text=True).stderr
    say(when, "script", "`distops run -n 1 ...`" in error)

if __name__ == "__main__":
    os.environ["MASTER_PORT"] = "1"  # as programs do, for PyTorch
    is_parent = distops.job.current().rank == 1
    if is_parent:
        have_children("before")
    comm = distops.init()
    if is_parent:
        have_children("after")
    say("sum", comm.allreduce(10**comm.rank))
"""


@pytest.mark.parametrize("launcher", EACH_LAUNCHER)
def test_children_before_and_after_the_ranks_own_init(start, launcher):
    outcomes = [f"{how} 1/2 1/2 refused" for how in ("fork", "forkserver", "os.fork", "spawn")]
    lines = [
        f"{when} {line}" for when in ("after", "before") for line in [*outcomes, "script True"]
    ]
    said = start.said(getattr(start, launcher)(2), start.python(FAMILY))
    assert said == [*sorted(lines), "sum 11", "sum 11"]


def test_workers_that_import_a_script_with_init_at_its_top_work_on_the_ranks_share(start):
    program = """
        import multiprocessing
        import distops
        comm = distops.init(exact_order=True)
        share = [1, 20, 300, 4000][comm.rank :: comm.size]

        def item(index):
            assert distops.init("shm", exact_order=True) is comm
            return share[index]

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                say(comm.allreduce(sum(pool.map(item, range(2)))))
    """
    said = start.said(start.ours(2, "--trace", "trace.json"), start.python(program))
    assert said == ["4321", "4321"]
    events = json.loads((start.folder / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events}) == 2


def test_a_worker_is_not_the_rank_though_it_imports_distops_first(start):
    program = """
        import multiprocessing

        def transport():
            import distops
            return distops.init().transport

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver") * (os.environ["RANK"] == "0"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    say(method, pool.apply(transport))
            say("rank", transport())
    """
    said = start.said(start.ours(2), start.python(program))
    assert said == ["fork none", "forkserver none", "rank shm", "rank shm", "spawn none"]


@pytest.mark.parametrize(
    ("launcher", "method", "top", "initializer"),
    [
        ("ours", "spawn", "meet()", None),
        ("agent", "fork", "", "meet"),
        ("ours", "fork", "comm = distops.init()", "inherit"),
        ("ours", "forkserver", "meet_or_exit()", None),
        pytest.param("mpiexec", "forkserver", "", "meet", marks=pytest.mark.mpi),
        pytest.param(
            "mpiexec", "fork", "comm = distops.init('mpi')", "inherit", marks=pytest.mark.mpi
        ),
    ],
)
def test_a_pool_whose_workers_cannot_start_ends_the_job(start, launcher, method, top, initializer):
    program = f"""
        import multiprocessing
        import distops

        def meet():
            distops.init().barrier()

        def inherit():
            comm.barrier()

        def meet_or_exit():
            try:
                meet()
            except distops.DistopsError:
                sys.exit(1)

        {top}
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1, {initializer}) as pool:
                pool.apply(int)
    """
    done = start.run(getattr(start, launcher)(2), start.python(program))
    assert done.returncode != 0
    assert 1 <= len(re.findall("distops: ending the rank", done.stderr)) <= 2, done.stderr
    cure = "Make the call in the" if initializer == "inherit" else "if __name__ == '__main__':"
    assert cure in done.stderr


def test_a_pool_whose_workers_catch_the_refusal_goes_on(start):
    program = """
        import contextlib, multiprocessing
        import distops
        comm, refusals = distops.init(), []

        def meet():
            for each in (comm, distops.init()):
                try:
                    each.barrier()
                except distops.DistopsError:
                    refusals.append(each)

        def gather(x):
            return comm.allgather(x)

        def count():
            return len(refusals), sys.gettrace()

        meet()
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver") * comm.rank:
                with multiprocessing.get_context(method).Pool(1, meet) as pool:
                    say(method, *pool.apply(count))
                    with contextlib.suppress(distops.DistopsError):  # a task may let it out
                        say(pool.map(gather, [1]))
            say(comm.allreduce(10**comm.rank))
    """
    said = start.said(start.ours(2), start.python(program))
    assert said == ["11", "11", "fork 2 None", "forkserver 4 None", "spawn 4 None"]


def test_the_forked_child_of_a_lone_process_is_a_job_of_its_own(start):
    program = """
        import distops
        comm = distops.init()
        if os.fork() == 0:
            say(distops.init() is comm, distops.init().allreduce(7))
        else:
            os.wait()
    """
    assert start.said(start.python(program)) == ["False 7"]


@pytest.mark.parametrize("launcher", EACH_LAUNCHER)
def test_the_child_of_wrappers_is_the_rank(start, launcher):
    shell = ["sh", "-c", '"$@"; exit', "sh"]
    profiler = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], close_fds=False))"
    wrappers = [*shell, "env", "A=1", sys.executable, "-c", profiler]
    program = "import distops; comm = distops.init(); say(comm.allreduce(10**comm.rank))"
    assert start.said(getattr(start, launcher)(2), wrappers, start.python(program)) == ["11", "11"]


def test_a_wrappers_programs_join_in_turn_and_never_at_once(start):
    program = """
        import distops
        comm = distops.init()
        say(comm.allreduce(10**comm.rank))
        if comm.rank == 1 and sys.argv[1:]:
            stranger = {name: v for name, v in os.environ.items() if name != "DISTOPS_CLAIM"}
            done = subprocess.run(sys.orig_argv[:2], env=stranger, capture_output=True, text=True)
            say("another process has joined" in done.stderr)
        comm.barrier()
    """
    twice = ["sh", "-c", '"$@" && "$@" again', "sh"]
    assert start.said(start.ours(2), twice, start.python(program)) == [*["11"] * 4, "True"]
