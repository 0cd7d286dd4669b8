"""The objects that never communicate. Run as a job, this prints what the real mpi4py answers."""

import copy
import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from distops import MPI, errors
from distops.MPI.attributes import Attributes, create_keyval, free_keyval
from distops.MPI.errors import retype

RANKS = 4


def outcome(mpi, call, *args):
    try:
        result = call(*args)
    except mpi.Exception as error:
        return f"class {error.Get_error_class()}"
    except Exception as error:
        return type(error).__name__
    if isinstance(result, mpi.Group):
        return result.Translate_ranks(), result.rank, result == mpi.GROUP_EMPTY
    return result


def observe_groups(mpi, world):
    rng = random.Random(0)

    def ranks(count):
        return rng.sample(range(count), rng.randint(0, count))

    for _ in range(200):
        a, b = world.Incl(ranks(RANKS)), world.Incl(ranks(RANKS))
        for call in (a.Union, a.Intersection, a.Difference, mpi.Group.Compare):
            yield outcome(mpi, call, a, b)
        yield outcome(mpi, a.Excl, ranks(a.size))
        yield a.Translate_ranks([*ranks(a.size), mpi.PROC_NULL], b)
        first, last = rng.randrange(RANKS), rng.randrange(RANKS)
        ranges = [(first, last, rng.randint(1, 3) * (1 if last >= first else -1))]
        yield outcome(mpi, world.Range_incl, ranges), outcome(mpi, world.Range_excl, ranges)
    for bad in ([RANKS], [-1], [0.0]):
        yield outcome(mpi, world.Incl, bad), outcome(mpi, world.Excl, bad)
    for bad in ([(0, RANKS, 1)], [(0, 1, 0)], [(2, 0, 1)], [(0, 1, 1), (1, 2, 1)]):
        yield outcome(mpi, world.Range_incl, bad)
    yield outcome(mpi, world.Translate_ranks, [RANKS])
    yield outcome(mpi, world.Compare, mpi.GROUP_NULL)


def observe_info(mpi):
    info = mpi.Info.Create({"b": "1", "a": "2"})
    calls = [
        (info.Set, "c", "3"), (info.Set, "b", "4"), (info.items,), (info.Get_nthkey, 2),
        (info.Get_nthkey, 3), (info.Get, "z"), (info.Delete, "z"), (info.Set, "", "x"),
        (info.Set, "k" * 300, "x"), (info.Set, "k", "x" * 2000), (info.Set, "k", 1),
        (info.pop, "z"), (info.pop, "z", "none"), (info.pop, "a"), (info.popitem,),
        (lambda: pickle.loads(pickle.dumps(info)).items(),), (info.Free,), (bool, info),
        (len, info), (info.Get, "b"), (info.get, "b"), (info.__setitem__, "b", "1"),
    ]  # fmt: skip
    return [outcome(mpi, *call) for call in calls]


def observe(mpi, world):
    grids = [(count, axes) for count in [*range(1, 400), 2160, 65536] for axes in range(1, 5)]
    grids += [(24, [0, 3, 0]), (24, [2, 0, 0, 2]), (24, [5, 0]), (24, [-1, 0]), (-1, 2), (6, -1)]
    # Their values are addresses, or differ between versions.
    loose = "VERSION", "UNWEIGHTED", "WEIGHTS_EMPTY", "HOST", "TYPECLASS_LOGICAL", "ERR_ABI"
    names = [k for k, v in vars(MPI).items() if type(v) is int and k.isupper() and k not in loose]
    return {
        "groups": list(observe_groups(mpi, world)),
        "dims": [outcome(mpi, mpi.Compute_dims, *grid) for grid in grids],
        "info": observe_info(mpi),
        "constants": {name: getattr(mpi, name) for name in names if name != "SUBVERSION"},
    }


@pytest.mark.mpi
def test_groups_grids_hints_and_constants_are_those_of_mpich():
    command = [sys.executable, "-m", "distops", "run", "-n", str(RANKS), "--mpi", __file__]
    output = subprocess.check_output(command, text=True, timeout=120)
    theirs = json.loads(output[output.index("{") :])
    if theirs.pop("vendor") != "MPICH":
        pytest.skip("needs MPICH, whose values and error classes these are")
    ours = json.loads(json.dumps(observe(MPI, MPI.Group._of(range(RANKS)))))
    for part in ours:
        assert ours[part] == theirs[part]


@pytest.mark.parametrize(
    "error",
    [
        errors.DistopsError("words"),
        errors.MismatchError("words"),
        errors.PeerLostError("words", [1]),
        errors.CollectiveTimeout("words", [1]),
        errors.DeadlockError("words", [1]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_of_distops_becomes_one_of_mpi_too(error):
    native, state = type(error), dict(vars(error))
    retype(error)
    errors.in_call(error, "Bcast", 2)
    for same in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(same, native) and isinstance(same, MPI.Exception)
        assert str(same) == same.Get_error_string() == "Bcast on rank 2: words"
        assert vars(same) == state
        assert same.Get_error_class() == same != MPI.SUCCESS


def test_a_group_refuses_the_repeated_rank_that_mpich_lets_through():
    with pytest.raises(MPI.Exception, match=r"Group\.Incl: rank 1 is named 2 times"):
        MPI.Group._of(range(3)).Incl([1, 1])


def test_an_exception_keeps_its_code_and_words():
    error = pickle.loads(pickle.dumps(MPI.Exception(MPI.ERR_TAG, "words")))
    assert (error.error_class, error.args) == (MPI.ERR_TAG, ("words",))
    code = MPI.Add_error_code(MPI.ERR_IO)
    MPI.Add_error_string(code, "own")
    assert (MPI.Exception(code).error_class, str(MPI.Exception(code))) == (MPI.ERR_IO, "own")


@pytest.mark.parametrize("name", ["INT", "SUM", "GROUP_EMPTY", "INFO_ENV", "ERRORS_RETURN"])
def test_a_predefined_handle_survives_pickling_and_freeing(name):
    constant = getattr(MPI, name)
    assert pickle.loads(pickle.dumps(constant)) is constant
    other = copy.deepcopy(type(constant)(constant))
    assert other == constant and other is not constant
    other.free()
    constant.free()
    assert constant and not other and other == type(constant)()


@pytest.mark.parametrize(
    "use",
    [
        lambda: MPI.Win.Allocate(8),
        lambda: MPI.File.Open(None, "name"),
        lambda: MPI.WIN_NULL.Fence(),
        lambda: MPI.FILE_NULL.size,
        lambda: MPI.Open_port(),
        lambda: MPI.INT.handle,
        lambda: MPI.Group.f2py(1),
        lambda: MPI._addressof(MPI.GROUP_EMPTY),
        lambda: MPI.INT.Pack_external_size("external32", 1),
    ],
)
def test_what_needs_a_real_mpi_is_refused_with_the_cure(use):
    with pytest.raises(NotImplementedError, match=r"distops does not have .*distops run --mpi"):
        use()


def test_operations_apply_to_objects_and_have_addresses():
    assert MPI.SUM("a", "b") == "ab"
    assert MPI.MAXLOC((2, 5), (2, 3)) == MPI.MINLOC((4, 0), (2, 3)) == (2, 3)
    assert MPI.Op.Create(lambda a, b, datatype: (a, b, datatype))(1, 2) == (1, 2, None)
    assert MPI._addressof(MPI.MAX) != MPI._addressof(MPI.MIN)


def test_a_status_is_copied_and_pickled_whole():
    status = MPI.Status()
    status._fill(3, 7, 24, True)
    for same in (MPI.Status(status), pickle.loads(pickle.dumps(status))):
        assert same == status != MPI.Status()
        assert (same.source, same.Get_tag(), same.Is_cancelled()) == (3, 7, True)
        assert (same.Get_count(), same.Get_count(MPI.DOUBLE)) == (24, 3)
        assert same.Get_count(MPI.C_DOUBLE_COMPLEX) == MPI.UNDEFINED


def test_attributes_are_copied_and_deleted_by_their_callbacks():
    deleted = []

    def delete(owner, keyval, value):
        deleted.append((owner, value))

    copiers = None, True, lambda *given: given[2] * 2, lambda *given: NotImplemented
    keys = [create_keyval(copier, delete) for copier in copiers]
    attributes = Attributes()
    for value, key in enumerate([keys[0], *keys]):
        attributes.set("owner", key, value)
    assert list(map(attributes.copy("owner").get, keys)) == [None, 2, 6, None]
    assert free_keyval(keys[1]) == MPI.KEYVAL_INVALID
    attributes.clear("owner")
    assert deleted == [("owner", value) for value in (0, 4, 3, 2, 1)]
    assert attributes.get(MPI.TAG_UB) == 2**31 - 1
    for key in (keys[1], MPI.TAG_UB, MPI.Datatype.Create_keyval()):
        with pytest.raises(MPI.Exception, match=r"Pass a key of Comm\.Create_keyval"):
            attributes.set("owner", key, 0)


def test_a_slice_of_a_buffer_keeps_the_memory_in_place():
    data = bytearray(b"abcdef")
    whole = MPI.buffer(data)
    part = whole[2:5]
    whole.release()
    with pytest.raises(BufferError):
        data.clear()
    part[:2], part[-1] = b"XY", ord("Z")
    assert data == b"abXYZf"
    assert part.address == MPI.Get_address(data) + 2
    with pytest.raises(TypeError, match="read-only"):
        part.toreadonly()[0] = 0


def test_allocated_memory_lasts_until_it_is_freed():
    address = MPI.Alloc_mem(16).address
    memory = MPI.memory.fromaddress(address, 16)
    np.frombuffer(memory, np.int64)[:] = 5, 6
    assert memory.cast("q").tolist() == [5, 6]
    MPI.Free_mem(memory)
    with pytest.raises(MPI.Exception, match="not from Alloc_mem, or was freed"):
        MPI.Free_mem(MPI.memory.fromaddress(address, 16))


if __name__ == "__main__":
    import mpi4py.MPI

    if (real := mpi4py.MPI).COMM_WORLD.rank == 0:
        json.dump(
            {"vendor": real.get_vendor()[0], **observe(real, real.COMM_WORLD.group)}, sys.stdout
        )
