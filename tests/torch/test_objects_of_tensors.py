"""Tensors inside the communicator's objects."""

import pickle
import tracemalloc
import weakref

import pytest
import torch

LENGTHS = [0, 5, 100_000]  # inside the pickle, and beside it


def of(rank, length, dtype=torch.float32):
    return torch.randint(1, 99, (length,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def varied(rank, length):
    tagged = torch.nn.Parameter(of(rank, length), requires_grad=False)
    tagged.tag = rank
    return {
        "bfloat16": of(rank, length, torch.bfloat16),
        "bool": of(rank, length) > 50,
        "leaf": of(rank, length).requires_grad_(),
        "parameter": torch.nn.Parameter(of(rank, length)),
        "tagged": tagged,
        "view": of(rank, 6 * length).view(length, 6).T[1::2],
        "conjugate": (of(rank, length) * 1j).conj(),
        "sparse": of(rank, length).to_sparse(),
        "meta": of(rank, length).to("meta"),
    }


def facts(x):
    layout = (x.stride(), x.storage_offset()) if x.layout is torch.strided else x.layout
    values = x.shape if x.is_meta else x.to_dense().resolve_conj().tolist()
    return type(x), x.dtype, x.requires_grad, x.is_conj(), vars(x), layout, values


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("length", LENGTHS)
def test_they_arrive_as_pickle_gives_them(comm, length):
    got = comm.allgather_object(varied(comm.rank, length))[1 - comm.rank]
    expected = pickle.loads(pickle.dumps(varied(1 - comm.rank, length)))
    assert got.keys() == expected.keys()
    for name, x in got.items():
        assert facts(x) == facts(expected[name]), name


@pytest.mark.parametrize("length", LENGTHS[1:])
def test_storages_stay_shared_and_apart_from_the_senders(comm, length):
    whole = of(comm.rank, length)
    for first, tail, bits in comm.allgather_object([whole, whole[2:], whole.view(torch.uint32)]):
        first[2] = 0.5
        assert (tail[0], bits[2].item()) == (0.5, 0x3F000000)
        assert first.untyped_storage().resizable() == (first.nbytes < 64 << 10)
    assert torch.equal(whole, of(comm.rank, length))
    assert whole.untyped_storage().resizable()


@pytest.mark.parametrize("extra", [None, lambda: "code that is shipped"], ids=["plain", "shipped"])
def test_a_state_dict_is_not_copied(comm, extra):
    length = 2**20
    state = {"a": of(0, length), "b": of(1, length)}
    state["tied"] = state["a"].detach()
    comm.broadcast_object([torch.ones(1), extra])  # which imports what is needed
    tracemalloc.start()  # PyTorch's own pickling goes through bytes, which this sees
    got, _ = comm.broadcast_object([state, extra])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch.testing.assert_close(got, state, rtol=0, atol=0)
    assert peak < (2 * comm.rank + 0.5) * state["a"].nbytes
    if comm.rank:  # both lie in the one message
        assert got["b"].data_ptr() - got["a"].data_ptr() == state["a"].nbytes


@pytest.mark.parametrize("length", LENGTHS[1:])
def test_nothing_holds_a_tensor_after_its_call(comm, length):
    x = of(comm.rank, length)
    comm.send_object(x, 1) if comm.rank == 0 else (x := comm.recv_object(0))
    assert torch.equal(x, of(0, length))
    alive = weakref.ref(x), weakref.ref(x.untyped_storage())
    del x
    assert [each() for each in alive] == [None, None]
