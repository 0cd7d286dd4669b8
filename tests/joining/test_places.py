"""The place, the address and the nonce that each launcher's variables give a rank."""

import os
import re
import sys

import pytest
from joining.test_finding import PAIR, PLACE, SUM, USUAL, setting, step

from distops import doctor, job, mpi_host, slurm
from distops.system.addresses import PORTS

AGENT = USUAL | {"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_USE_AGENT_STORE": "True"}
NODE = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
STEP = step(4, rank=3) | {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
STEP |= {"SLURM_LOCALID": "1", "SLURM_GTIDS": "2,3"}
STEP |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
PMI2 = {"PMI_RANK": "3", "PMI_SIZE": "4", "PMI_FD": "9", "PMI_JOBID": "7.0"}
PMIX = {"PMIX_RANK": "3", "PMIX_NAMESPACE": "slurm.pmix.7.0"}


@pytest.fixture
def place(monkeypatch):
    """Gives the job of these variables alone."""
    usual = dict(os.environ)

    def place(variables):
        monkeypatch.setattr(os, "environ", usual | variables)
        return job.joinable()

    return place


@pytest.mark.parametrize(
    ("variables", "address", "meets_in_store", "on_host"),
    [
        (AGENT | NODE, "127.0.0.1:1", True, (1, 2)),
        (AGENT | NODE | {"TORCHELASTIC_USE_AGENT_STORE": "False"}, "127.0.0.1:1", False, (1, 2)),
        (AGENT | NODE | {"LOCAL_WORLD_SIZE": "4"}, "", False, (3, 4)),
        (USUAL | NODE, "127.0.0.1:1", False, (1, 2)),
        (USUAL | NODE | {"LOCAL_WORLD_SIZE": ""}, "127.0.0.1:1", False, (0, 1)),
        (USUAL | NODE | {"MASTER_ADDR": "::1"}, "[::1]:1", False, (1, 2)),
        (USUAL | NODE | step(1), "127.0.0.1:1", False, (1, 2)),
        (USUAL | NODE | {"PMIX_RANK": "0"}, "127.0.0.1:1", False, (1, 2)),
        (STEP, "127.0.0.1:20707", False, (1, 2)),
        (STEP | {"MASTER_PORT": "5"}, "127.0.0.1:5", False, (1, 2)),
        (STEP | {"MASTER_ADDR": "localhost"}, "localhost:20707", False, (1, 2)),
        (STEP | {"SLURM_STEP_NUM_NODES": "1"}, "", False, (1, 2)),
        (job.Job("x", 3, 4, address="a:1", node_ranks=range(2, 4)), "a:1", False, (1, 2)),
    ],
)
def test_the_place(place, variables, address, meets_in_store, on_host):
    found = place(variables if isinstance(variables, dict) else variables.environment())
    assert (found.rank, found.size, found.under_mpi) == (3, 4, False)
    assert (found.address, found.meets_in_store) == (address, meets_in_store)
    assert job.on_host(found) == on_host


def test_only_this_hosts_ranks_are_known_to_have_exited(place):
    ours = job.Job(job.new_nonce(), 2, 4, address="a:1", node_ranks=range(2, 4))
    assert list(filter(place(ours.environment()).is_lost, range(4))) == [2, 3]


@pytest.mark.parametrize(
    ("variables", "peers", "others"),
    [
        # An agent does not count the restarts that another's workers caused.
        (AGENT | NODE, {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "1"}, {"MASTER_PORT": "2"}),
        (USUAL, {"RANK": "1", "MASTER_ADDR": "localhost"}, {"MASTER_PORT": "2"}),
        (STEP, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}),
        (STEP, {"SLURM_PROCID": "0"}, {"SLURM_RESTART_COUNT": "1"}),
    ],
)
def test_the_nonce_is_the_peers_and_no_other_jobs(place, variables, peers, others):
    own, peer, other = (place(variables | each).nonce for each in ({}, peers, others))
    assert own == peer != other


def test_a_host_may_have_the_same_rank_of_two_jobs_with_one_port(place):
    jobs = [place(USUAL | {"MASTER_ADDR": host}) for host in ("127.0.0.1", "127.0.0.2")]
    assert len({each.liveness_socket(0) for each in jobs}) == 2  # which names the rank's lock


def test_steps_on_one_node_get_different_ports():
    steps = [(str(number), str(n)) for number in range(10**7, 10**7 + 20) for n in range(20)]
    ports = {slurm.port({"SLURM_JOB_ID": number, "SLURM_STEP_ID": n}) for number, n in steps}
    assert len(ports) == len(steps)
    assert ports <= set(PORTS)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("n[09-11,13],a", "n09"), ("r[1,2]n[3-4]-ib", "r1n3-ib")]
)
def test_the_first_node(monkeypatch, nodes, first):
    monkeypatch.setattr(slurm, "_reachable", str)
    assert slurm.first_host({"SLURM_STEP_NODELIST": nodes}) == first


@pytest.mark.parametrize(
    ("variables", "has_mpi4py", "under_mpi"),
    [
        (PMI2, True, True),
        (PMIX, True, True),
        ({"I_MPI_PMI_LIBRARY": "libpmi.so"}, True, True),
        (PMIX, False, False),
        (PMI2 | {"PMI_SIZE": "5", "PMI_JOBID": ""}, True, False),
        (PMIX | {"PMIX_NAMESPACE": "prterun-a-1@1"}, True, False),
    ],
)
def test_a_step_uses_mpi_only_if_it_can(monkeypatch, variables, has_mpi4py, under_mpi):
    monkeypatch.setattr(slurm, "_has_mpi4py", lambda: has_mpi4py)
    assert slurm.uses_mpi(STEP | variables) == under_mpi


def test_mpichs_wheel_leaves_ucx_only_between_nodes_of_pmi2(monkeypatch, tmp_path):
    def netmod(variables):
        monkeypatch.setattr(os, "environ", variables)
        return mpi_host.needed_variables().get("MPIR_CVAR_CH4_NETMOD")

    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert netmod(STEP | PMI2) is None
    (tmp_path / "lib/mpich/libfabric").mkdir(parents=True)
    (tmp_path / "lib/libmpi.so.12").touch()
    assert netmod(STEP | PMI2) == "ofi"
    assert netmod(STEP | PMI2 | {"SLURM_STEP_NUM_NODES": "1"}) is None
    assert netmod(STEP | PMI2 | {"MPIR_CVAR_CH4_NETMOD": "ucx"}) is None
    assert netmod(STEP) is None


def test_a_batch_script_of_several_tasks_is_told_of_srun(place):
    with pytest.warns(RuntimeWarning, match="3 tasks, but .* size 1. Put `srun` before"):
        assert place({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}).size == 1


def test_the_tasks_of_one_node_need_no_mpi(start):
    both = 'SLURM_PROCID=0 "$@" & SLURM_PROCID=1 "$@" && wait $!'
    variables = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid())}
    program = start.python(f"sys.modules['mpi4py'] = None\n{SUM}")
    assert start.said(["sh", "-c", both, "sh"], program, **variables) == PAIR


def test_a_pools_workers_that_set_the_four_variables_are_the_ranks(start):
    program = """
        import multiprocessing, distops

        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            comm = distops.init()
            say(comm.rank, comm.size, comm.allreduce(10**comm.rank))

        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(2), chunksize=1)
    """
    port = str(10_000 + os.getpid() % 10_000)
    assert start.said(start.python(program), MASTER_PORT=port) == PAIR


def test_a_launcher_beneath_a_task_counts_and_left_over_variables_do_not(start):
    task = ["sh", "-c", '"$@"; exit', "sh"]
    inner = setting(**USUAL | {"RANK": "7", "WORLD_SIZE": "8"})
    assert start.said(task, inner, start.python(PLACE), **step(2)) == ["7 8"]
    assert start.said(inner, start.ours(1), start.python(PLACE)) == ["0 1"]


def test_the_launchers_of_a_step_say_once_that_they_are_separate_jobs(start):
    def notices(rank, *flags):
        done = start.run(start.ours(1, *flags), ["true"], **step(2, rank))
        assert done.returncode == 0, done.stderr
        return re.findall("separate job.*--nnodes 2", done.stderr)

    assert [len(notices(0)), len(notices(1)), len(notices(0, "--nnodes=1"))] == [1, 0, 0]


@pytest.mark.parametrize("rank", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_a_wait_names_the_variables_that_may_be_left_over(start, rank):
    program = """
        import distops
        from distops.transport.fabric import rendezvous
        rendezvous._WARNING_SECONDS = 0
        distops.init(timeout=0.2)
    """
    port = str(10_000 + os.getpid() % 10_000)
    said = start.run(start.python(program), **USUAL | {"RANK": rank, "MASTER_PORT": port}).stderr
    words = f"127.0.0.1:{port}. RANK={rank}, WORLD_SIZE=2, MASTER_ADDR=.*MASTER_PORT={port}.*unset"
    assert len(re.findall(f"distops: rank {rank} is waiting.*{words}", said)) == 1, said
    assert re.search(f"CollectiveTimeout: .*{words}", said, re.S), said


def test_the_doctor_shows_that_the_variables_make_a_job(place):
    place(USUAL)
    assert any("RANK=0, WORLD_SIZE=2" in each.text and each.ok for each in doctor._host())
