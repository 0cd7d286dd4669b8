"""Datatypes and their reductions. Run as a script, this prints what the real mpi4py answers."""

import itertools
import json
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from distops import MPI
from distops.MPI.datatypes import datatype_for, definition_of, element_name
from distops.mpi4py.util import dtlib

SEEDS = range(int(os.environ.get("DATATYPE_SEEDS", 400)))
MEMORY = np.random.default_rng(0).integers(0, 256, 2**21, np.uint8)
LEAVES = ["CHAR", "SHORT", "INT", "DOUBLE", "C_COMPLEX", "SHORT_INT", "DOUBLE_INT"]
OPS = "MAX MIN SUM PROD LAND LOR LXOR BAND BOR BXOR MAXLOC MINLOC REPLACE NO_OP"
# MPICH's builds differ in whether they have these, and in what they call them.
OPTIONAL = {"BFLOAT16_T", "FLOAT16_T", "REAL16", "COMPLEX32"}
NAMED = sorted({k for k, v in vars(MPI).items() if isinstance(v, MPI.Datatype) and v} - OPTIONAL)


def random_type(mpi, rng, depth, outermost=False):
    """Only the outermost may be empty or a darray, since MPICH gives those loose true bounds."""
    if depth == 0:
        return getattr(mpi, rng.choice(LEAVES))

    def numbers(count, low, high):
        return [rng.randint(low, high) for _ in range(count)]

    old, n = random_type(mpi, rng, depth - 1), rng.randint(1, 3)
    least = 0 if outermost and rng.random() < 0.3 else 1
    order = rng.choice([mpi.ORDER_C, mpi.ORDER_F])
    match rng.randrange(12):
        case 0:
            return old.Create_contiguous(rng.randint(least, 3))
        case 1:
            return old.Create_vector(*numbers(2, least, 3), rng.randint(-4, 4))
        case 2:
            return old.Create_hvector(*numbers(2, least, 3), rng.randint(-40, 40))
        case 3:
            return old.Create_indexed(numbers(n, least, 3), numbers(n, -3, 6))
        case 4:
            return old.Create_hindexed(numbers(n, least, 3), numbers(n, -20, 60))
        case 5:
            return old.Create_indexed_block(rng.randint(least, 3), numbers(n, -3, 6))
        case 6:
            return old.Create_hindexed_block(rng.randint(least, 3), numbers(n, -20, 60))
        case 7:
            olds = [old, *(random_type(mpi, rng, rng.randrange(depth)) for _ in range(n))]
            return old.Create_struct(numbers(n + 1, least, 2), numbers(n + 1, -20, 60), olds)
        case 8:
            subsizes, starts = numbers(n, 1, 2), numbers(n, 0, 1)
            sizes = [a + b + rng.randrange(2) for a, b in zip(subsizes, starts, strict=True)]
            return old.Create_subarray(sizes, subsizes, starts, order)
        case 9 if outermost:
            grid = numbers(2, 1, 3)
            cuts = [(mpi.DISTRIBUTE_BLOCK, mpi.DISTRIBUTE_DFLT_DARG), (mpi.DISTRIBUTE_CYCLIC, n)]
            distribs, dargs = zip(*rng.choices(cuts, k=2), strict=True)
            size = grid[0] * grid[1]
            rank, sizes = rng.randrange(size), numbers(2, 3, 7)
            return old.Create_darray(size, rank, sizes, distribs, dargs, grid, order)
        case 10:
            return old.Create_resized(rng.randint(-8, 8), rng.randint(1, 40))
    return old.Dup()


def observe_type(mpi, seed):
    rng = random.Random(seed)
    made = random_type(mpi, rng, rng.randint(1, 3), outermost=True).Commit()
    datatype = pickle.loads(pickle.dumps(made))
    seen = {"size": datatype.size, "contents": [*made.envelope, *made.contents[:3]]}
    if datatype.size == 0:  # no message depends on such a type's bounds
        return seen
    seen["bounds"] = datatype.Get_extent()
    if datatype.combiner != mpi.COMBINER_DARRAY:
        seen["true bounds"] = datatype.Get_true_extent()
    if datatype.extent <= 0:  # Pack divides by it
        return seen
    # Two elements, in the middle of enough memory for whatever lies outside their extents.
    assert abs(datatype.true_lb) + abs(datatype.true_ub) + datatype.extent < len(MEMORY) // 2
    elements = mpi.buffer.fromaddress(MEMORY.ctypes.data + len(MEMORY) // 2, 2 * datatype.extent)
    packed = bytearray(datatype.Pack_size(2, mpi.COMM_SELF))
    seen["packed"] = datatype.Pack(elements, packed, 0, mpi.COMM_SELF), packed.hex()
    status = mpi.Status()
    status.count = 3 * datatype.size
    seen["count"] = status.Get_count(datatype)
    return seen


def observe_named(mpi, name):
    datatype = getattr(mpi, name)
    seen = {
        "bounds": [datatype.size, datatype.Get_extent(), datatype.Get_true_extent()],
        "names": [datatype.name, datatype.typechar, datatype.typestr, mpi._typecode(datatype)],
    }
    util = dtlib if mpi is MPI else sys.modules["mpi4py.util.dtlib"]
    dtype = util.to_numpy_dtype(datatype)
    for op in OPS.split():
        a, b = np.zeros((2, 6), dtype)
        for array, values in [(a, [0, 0, 3, 5, 2, 2]), (b, [0, 6, 0, 3, 2, 7])]:
            array[:] = values
            if dtype.names:
                array["f1"] = np.roll(values, 2)
        try:
            getattr(mpi, op).Reduce_local([a, 6, datatype], [b, 6, datatype])
            seen[op] = str(b.tolist())
        except mpi.Exception as error:
            seen[op] = error.Get_error_class()
    return seen


def observe_errors(mpi):
    calls = [
        lambda: mpi.INT.Create_contiguous(-1),
        lambda: mpi.INT.Create_contiguous(2.0).size,
        lambda: mpi.INT.Create_vector(2.0, 1.0, 3.0).extent,
        lambda: mpi.INT.Create_indexed([1.0], [2.0]).lb,
        lambda: mpi.INT.Create_subarray([4.0], [2.0], [1.0]).size,
        lambda: mpi.INT.Create_resized(0.0, 8.0).extent,
        lambda: mpi.INT.Create_contiguous("2"),
        lambda: mpi.INT.Create_vector(-1, 1, 1),
        lambda: mpi.INT.Create_vector(1, -1, 1),
        lambda: mpi.INT.Create_hvector(1, -1, 1),
        lambda: mpi.INT.Create_indexed([1, -1], [0, 1]),
        lambda: mpi.INT.Create_indexed([1], [0, 1]),
        lambda: mpi.INT.Create_indexed_block(-1, [0]),
        lambda: mpi.Datatype.Create_struct([-1], [0], [mpi.INT]),
        lambda: mpi.Datatype.Create_struct([1], [0], [mpi.DATATYPE_NULL]),
        lambda: mpi.Datatype.Create_struct([1], [0], ["i"]),
        lambda: mpi.INT.Create_subarray([4], [2], [-1]),
        lambda: mpi.INT.Create_subarray([4], [0], [0]).Get_extent(),
        lambda: mpi.INT.Create_subarray([4], [2], [0], 0),
        lambda: mpi.INT.Create_darray(2, 2, [4], [mpi.DISTRIBUTE_BLOCK], [2], [2]),
        lambda: mpi.INT.Create_darray(2, 0, [4], [mpi.DISTRIBUTE_BLOCK], [1], [2]),
        lambda: mpi.INT.Create_contiguous(2).Pack(bytes(8), bytearray(8), 0, mpi.COMM_SELF),
        lambda: mpi.INT.Pack(bytes(8), bytes(8), 0, mpi.COMM_SELF),
        lambda: mpi.INT.Pack_size(-1, mpi.COMM_SELF),
        lambda: mpi.INT.Free(),
        lambda: mpi.INT.Get_contents(),
        lambda: mpi.DATATYPE_NULL.Commit(),
        lambda: mpi.Datatype.Match_size(mpi.TYPECLASS_REAL, 3),
        lambda: mpi.Datatype.fromcode("V8"),
        lambda: mpi.SUM.Reduce_local([bytes(4), 1, dup := mpi.INT.Dup()], [bytearray(4), 1, dup]),
    ]
    return [outcome(mpi, call) for call in calls]


def outcome(mpi, call):
    try:
        return call()
    except mpi.Exception as error:
        return f"class {error.Get_error_class()}"
    except Exception as error:
        return type(error).__name__


def observe(mpi):
    return {
        "random": [observe_type(mpi, seed) for seed in SEEDS],
        "named": {name: observe_named(mpi, name) for name in NAMED},
        "errors": observe_errors(mpi),
        "codes": {code: datatype.typestr for code, datatype in mpi._typedict.items()},
    }


@pytest.mark.mpi
def test_datatypes_answer_as_those_of_mpich():
    theirs = json.loads(subprocess.check_output([sys.executable, __file__], timeout=120))
    if theirs.pop("vendor") != "MPICH":
        pytest.skip("needs MPICH, whose padding and error classes these are")
    ours = json.loads(json.dumps(observe(MPI)))
    for seed in SEEDS:
        assert ours["random"][seed] == theirs["random"][seed], f"seed {seed}"
    for part in ours:
        assert ours[part] == theirs[part]


def struct(*datatypes):
    return MPI.Datatype.Create_struct(
        [1] * len(datatypes), range(0, 4096 * len(datatypes), 4096), datatypes
    )


def signature(datatype, nbytes):
    value = definition_of(datatype, "test").layout.elements.signature()
    return value(nbytes) if callable(value) else value


def test_a_signature_depends_on_the_flattened_elements_alone():
    def nested(rng, depth):
        if depth == 0:
            leaf = rng.choice([MPI.INT, MPI.INT32_T, MPI.FLOAT, MPI.SHORT])
            return leaf, [leaf.typestr]
        parts = [nested(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
        datatypes, kinds = zip(*parts, strict=True)
        count = rng.randint(1, 3)
        return struct(*datatypes).Create_vector(count, 1, 2), [*itertools.chain(*kinds)] * count

    by_sequence, status = {}, MPI.Status()
    for seed in range(150):
        datatype, kinds = nested(random.Random(seed), 3)
        status.count = 0
        for count, kind in enumerate((kinds * 2)[:24], 1):
            status.count += int(kind[1])
            assert status.Get_elements(datatype) == count
            prefix, found = tuple((kinds * 2)[:count]), signature(datatype, status.count)
            if len(set(prefix)) == 1:
                assert element_name(found) == np.dtype(kind).name
            else:
                assert 128 <= found < 2**31
                assert by_sequence.setdefault(prefix, found) == found
        status.count += 1
        assert status.Get_elements(datatype) == status.Get_count(datatype) == MPI.UNDEFINED
    assert len(set(by_sequence.values())) == len(by_sequence) > 500


@pytest.mark.parametrize("wild", ["BYTE", "PACKED", "CHAR"])
def test_bytes_match_anything(wild):
    assert signature(struct(MPI.INT, getattr(MPI, wild)), 4) == 0


def test_huge_regular_types_cost_no_memory_or_time():
    side = 10**6
    box = MPI.DOUBLE.Create_subarray([side] * 3, [side - 2] * 3, [1] * 3).Commit()
    assert (box.size, box.true_lb) == (8 * (side - 2) ** 3, 8 * (side**2 + side + 1))
    pair = MPI.Datatype.Create_struct([1, 1], [0, 4], [MPI.INT, MPI.FLOAT])
    pairs = pair.Create_vector(side**2, 1, 2).Commit()
    assert signature(pairs, pairs.size - 4) == signature(pair, pairs.size - 4)


def test_copies_share_a_commit_and_decoded_types_outlive_each_other():
    first = MPI.INT.Create_contiguous(2)
    copy = MPI.Datatype(first)
    first.Commit()
    assert copy == first and copy._map is first._map is not None
    outer = first.Create_vector(2, 1, 2)
    outer.decode()[0].Free()
    assert first.size == 8
    first.Free()
    assert first == MPI.DATATYPE_NULL and first._map is None
    assert outer.decode()[0].size == 8


def test_an_own_operation_sees_the_layout_of_its_datatype():
    record = np.dtype([("count", "i1"), ("mean", "f8")], align=True)
    datatype = dtlib.from_numpy_dtype(record).Commit()

    def subtract(inbuf, inoutbuf, given):
        assert given == datatype
        a, b = np.frombuffer(inbuf, record), np.frombuffer(inoutbuf, record)
        for name in record.names:
            b[name] = a[name] - b[name]
        a[:] = 0

    a, b = np.array([(5, 0.5), (7, 4)], record), np.array([(1, 2), (2, 1)], record)
    MPI.Op.Create(subtract).Reduce_local([a, datatype], [b, datatype])
    assert a.tolist() == [(5, 0.5), (7, 4)]
    assert b.tolist() == [(4, -1.5), (5, 3)]


def test_only_predefined_folds_are_kept():
    assert MPI.SUM._fold_for(MPI.LONG) == MPI.SUM._folds[MPI.LONG._map] == "sum"
    assert MPI.LAND._fold_for(MPI.LONG).__qualname__ == "LAND of int64"
    own = MPI.Op.Create(print)
    assert own._fold_for(MPI.DOUBLE_INT).__qualname__ == "print of int32 and float64"
    assert own._folds == {}
    with pytest.raises(MPI.Exception, match=r"MPI\.BAND to MPI_DOUBLE\. Use a named integer"):
        MPI.BAND._fold_for(MPI.DOUBLE)


def test_formats_and_dtypes_name_datatypes():
    for code in "?bhilqBHILQefdgFDG":
        array = np.zeros(1, code)
        assert datatype_for(array.dtype) is datatype_for(memoryview(array).format)
        assert datatype_for(array.dtype).typestr == array.dtype.str[1:]
    assert datatype_for("<f8") is MPI.DOUBLE
    assert datatype_for("1w") is datatype_for(np.dtype("U1")) is MPI.WCHAR
    for swapped in (">d", np.dtype(">f8")):
        with pytest.raises(BufferError, match="non-native byte order"):
            datatype_for(swapped)
    for unknown in ("x", np.dtype("S3"), np.dtype("i4,f8"), np.dtype(object)):
        with pytest.raises(KeyError, match="cannot map"):
            datatype_for(unknown)


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("fields", ["i1,f8", "(2,3)i2,c8,u1", [("f0", "i1"), ("f1", "i2,f8", 2)]])
def test_records_survive_the_round_trip(fields, align):
    dtype = np.dtype(fields, align=align)
    datatype = dtlib.from_numpy_dtype(dtype)
    assert datatype.extent == dtype.itemsize
    assert dtlib.to_numpy_dtype(datatype) == dtype
    assert dtlib.to_numpy_dtype(datatype).isalignedstruct == align


if __name__ == "__main__":
    import mpi4py.util.dtlib

    json.dump({"vendor": mpi4py.MPI.get_vendor()[0], **observe(mpi4py.MPI)}, sys.stdout)
