"""The words for what the core finds wrong with a call. Most functions return the error.

The classes are those that mpi4py on MPICH raises.
"""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distops import _core
from distops.comm import messages
from distops.MPI import errors
from distops.MPI.constants import BOTTOM
from distops.MPI.errors import Exception as Error
from distops.MPI.errors import MismatchError
from distops.MPI.signatures import element_name

Block = tuple[int, str]  # a count, and a datatype's name

_MOST_SHOWN = 8

not_one_for_each_rank = messages.not_one_for_each_rank  # the core looks it up here


def no_buffer(argument: str, value: object) -> TypeError:
    kind = getattr(value, "dtype", None) == np.dtype(object) and "an array of objects"
    return TypeError(
        f"{argument} is {kind or reprlib.repr(value)}. Pass a buffer, such as a NumPy array, or a "
        "list as in [array, count, datatype]. The lower-case calls take any object."
    )


def odd_spec(argument: str, spec: object) -> ValueError:
    return ValueError(
        f"{argument} is {reprlib.repr(spec)}. Pass [buffer, datatype], [buffer, count, datatype] "
        "or [buffer, count, displacement, datatype]."
    )


def no_datatype(value: object) -> TypeError:
    return TypeError(
        f"the datatype is {reprlib.repr(value)}. Pass an MPI.Datatype or a type code, such as 'd'."
    )


def unusable_datatype(datatype: Any) -> Error:
    if datatype:
        return Error(errors.ERR_TYPE, "the datatype is not committed. Call its Commit() first.")
    return Error(errors.ERR_TYPE, "the datatype is null. Free it only after its last use.")


def on_gpu(argument: str) -> BufferError:
    return BufferError(
        f"{argument} is on a GPU. Pass it to the same call of distops.from_mpi(comm), or run the "
        "program on an MPI that knows CUDA with `distops run --mpi`."
    )


def strided(argument: str, buffer: object) -> Exception:
    return (ValueError if isinstance(buffer, np.ndarray) else BufferError)(
        f"{argument} is not contiguous. Pass a copy, or the whole array with a derived datatype."
    )


def read_only(argument: str, buffer: object) -> Exception:
    return (ValueError if isinstance(buffer, np.ndarray) else BufferError)(
        f"{argument} is read-only. Pass a buffer that can be written."
    )


def no_count(argument: str, nbytes: int, datatype: Any) -> ValueError:
    return ValueError(
        f"{argument} has {nbytes} bytes, which is no multiple of its datatype's extent, "
        f"{datatype.extent}. Give the count: [buffer, count, datatype]."
    )


def uneven(argument: str, count: int, size: int) -> ValueError:
    return ValueError(
        f"{argument} has {count} elements, which {size} ranks cannot share evenly. Give a count, "
        "or use the call's v form."
    )


def bad_displacement(argument: str, first: int, nbytes: int, datatype: Any) -> ValueError:
    return ValueError(
        f"{argument} has a displacement of {first} elements of extent {datatype.extent}, which is "
        f"outside its {nbytes} bytes. Pass one inside them."
    )


def negative_count(argument: str, count: int) -> ValueError:
    return ValueError(f"{argument} has a count of {count}. Pass 0 or more.")


def too_many(argument: str, count: int, first: int) -> OverflowError:
    return OverflowError(f"{argument} has {count} elements from {first} on, which no memory holds.")


def check_bounds(argument: str, owner: Any, low: int, high: int, count: int, name: str) -> None:
    """Raise unless the addresses lie in what `owner` is a view of, as a grid's column may."""
    if owner is None:
        raise ValueError(f"{argument} is None, but its count is {count}. Pass a buffer.")
    start = end = 0
    while owner is not None:
        if owner is BOTTOM or (isinstance(owner, _core.Memory) and owner.obj is None):
            return  # only the program knows what lies at its addresses
        if isinstance(owner, np.ndarray):
            start, end = np.lib.array_utils.byte_bounds(owner)
            owner = owner.base
        elif hasattr(owner, "untyped_storage"):  # a tensor
            storage, owner = owner.untyped_storage(), None
            start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        else:
            try:
                start, nbytes, _, _ = _core.memory_of(owner, False)
            except (TypeError, BufferError):
                break
            end, owner = start + nbytes, getattr(owner, "obj", None)
        if start <= low and high <= end:
            return
    raise Error(
        errors.ERR_BUFFER,
        f"{argument} has {end - start} bytes, but its {count} of {name} lie from byte "
        f"{low - start} to {high - start}. Lower the count or the displacement, or pass more room.",
    )


def aliased() -> Error:
    return Error(
        errors.ERR_BUFFER,
        "sendbuf and recvbuf share memory. Pass MPI.IN_PLACE, or give each its own.",
    )


def unlike_buffers(sent: Block, received: Block) -> ValueError:
    return ValueError(
        f"sendbuf has {_blocks([sent])} for each result, but recvbuf has {_blocks([received])}. "
        "Give both the same datatype and count."
    )


def bad_recvcounts(counts: Sequence[int], whole: int, own: int) -> ValueError:
    return ValueError(
        f"recvcounts is {reprlib.repr(list(counts))}, the input has {whole} elements, and recvbuf "
        f"has {own}. The counts must add up to the input's, and recvbuf must hold this rank's."
    )


def no_op(op: object) -> TypeError:
    return TypeError(f"op is {op!r}. Pass an MPI.Op, such as MPI.SUM or one of MPI.Op.Create.")


def no_status(status: object) -> TypeError:
    return TypeError(f"status is {status!r}. Pass an MPI.Status, or None.")


def no_requests(requests: object) -> TypeError:
    return TypeError(f"requests is {reprlib.repr(requests)}. Pass a list of MPI.Request.")


def cannot_start(is_persistent: bool) -> Error:
    state = "is active. Wait for it first" if is_persistent else "is null, or not persistent"
    return Error(errors.ERR_REQUEST, f"Start: the request {state}.")


def bad_root(root: int, size: int) -> Error:
    return Error(errors.ERR_ROOT, f"root is {root}. Pass a rank from 0 to {size - 1}.")


def bad_peer(is_source: bool, peer: int, size: int) -> Error:
    name, others = ("source", ", ANY_SOURCE") if is_source else ("dest", "")
    words = f"{name} is {peer}. Pass a rank from 0 to {size - 1}{others} or PROC_NULL."
    return Error(errors.ERR_RANK, words)


def bad_tag(tag: int) -> Error:
    return Error(errors.ERR_TAG, f"the tag is {tag}. Pass one from 0 to {2**31 - 1}.")


def judge_message(
    typemap: _core.TypeMap | None, room: int, nbytes: int, code: int, source: int
) -> None:
    """Raise unless a message of elements with this `code` belongs there. Raw bytes have no map."""
    if typemap and code and typemap.type(nbytes) not in (0, code):
        raise MismatchError(
            f"rank {source} has sent {element_name(code)}, but buf takes {typemap.name}. Use one "
            "type on both sides, or MPI.BYTE on either. The message is used up."
        )
    if nbytes > room:
        raise Error(
            errors.ERR_TRUNCATE,
            f"the message is truncated: rank {source} has sent {nbytes} bytes, and buf has room "
            f"for {room}. Pass a larger one, or ask Probe for the count. The message is used up.",
        )


def facts_of(
    sent: list[Block], received: list[Block], counts: Sequence[int], op: Any, root: int, number: int
) -> dict[str, str]:
    """Return what the report of a mismatch shows of a collective."""
    facts = {
        "sends": _blocks(sent),
        "receives": _blocks(received),
        "recvcounts": reprlib.repr(list(counts)) * bool(counts),
        "op": op and (op.upper() if isinstance(op, str) else op.__qualname__),
        "root": str(root) * (root >= 0),
        "request": f"number {number}" * bool(number),
    }
    return {name: fact for name, fact in facts.items() if fact}


def _blocks(blocks: list[Block]) -> str:
    if len(set(blocks)) == 1:
        return "{} {}".format(*blocks[0]) + " a rank" * (len(blocks) > 1)
    shown = [f"{count} {name}" for count, name in blocks[:_MOST_SHOWN]]
    return f"[{', '.join(shown)}{', ...' * (len(blocks) > _MOST_SHOWN)}]" * bool(blocks)
