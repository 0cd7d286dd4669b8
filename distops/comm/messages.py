"""The words for what the core finds wrong with a call. Each function returns the error."""

from copy import copy
from typing import Any

from distops.arrays import describe
from distops.comm.trees import CONTAINERS, container_name
from distops.errors import CollectiveTimeout, DistopsError
from distops.transport.contract import Transport

Nodes = list[tuple[str, Any]]


def closed() -> DistopsError:
    return DistopsError("the communicator is closed. distops.init() gives a new one.")


def closed_during_call() -> DistopsError:
    return DistopsError("the communicator was closed during the call.")


def failure_of(transport: Transport, cause: DistopsError | None) -> DistopsError:
    """Return a new error for a transfer that cannot finish."""
    try:
        transport.poll(())
    except DistopsError as error:
        return error.with_traceback(None)
    return copy(cause) if cause else closed_during_call()


def second_thread() -> DistopsError:
    error = DistopsError(
        "another thread is inside a collective of this communicator, or a run of one of its "
        "engines. Give each thread a communicator of its own, with group()."
    )
    vars(error)["_came_second"] = True
    return error


def came_second(error: BaseException) -> bool:
    """Whether it is that error. The call has not begun, so it can still be submitted."""
    return "_came_second" in vars(error)


def interrupted_collective() -> DistopsError:
    return DistopsError(
        "this thread is already inside a collective of this communicator, or a run of one of its "
        "engines. In a signal handler, set a flag and make the call later."
    )


def interrupted_transfer() -> DistopsError:
    return DistopsError(
        "this thread is already inside MPI, in a transfer. In a signal handler, set a flag and "
        "make the call later."
    )


def waits_for_itself() -> DistopsError:
    return DistopsError("a submitted call cannot wait for its own future.")


def earlier_gpu_call(seconds: float) -> CollectiveTimeout:
    return CollectiveTimeout(
        f"a GPU collective that this thread submitted earlier has not run within {seconds:g} s, "
        "and this one must follow it. The communicator is broken. Make GPU collectives in the same "
        "order on all ranks, across communicators too.",
        [],
    )


def no_threads(needs_helper: bool) -> DistopsError:
    what = "no call can run in the background" if needs_helper else "no other thread can transfer"
    return DistopsError(
        f"MPI was initialised without THREAD_MULTIPLE, so {what}. Leave mpi4py.rc.thread_level at "
        "its default."
    )


def not_a_bound_method(method: object) -> TypeError:
    return TypeError(
        f"method is {method!r}. Pass a bound method and then its arguments, as in "
        "comm.submit(comm.allreduce, x)."
    )


def keys_print_alike(key: object) -> TypeError:
    return TypeError(
        f"two keys of one dict both print as [{key!r}], so ranks cannot match them. Use strings or "
        "numbers as keys."
    )


def holds_itself(inner: str, outer: str, container: object) -> ValueError:
    return ValueError(
        f"{inner} is {outer}, so that {container_name(container)} holds itself. Take that item "
        "out, or use broadcast_object or allgather_object."
    )


def too_deep(argument: str, limit: int, path: str) -> ValueError:
    return ValueError(
        f"{argument} is nested more than {limit} deep, which is the limit, under {argument}{path}. "
        "Flatten it."
    )


def unlike_out(result: Nodes, out: Nodes) -> ValueError:
    wanted, given = (
        {p for p, node in each if not isinstance(node, CONTAINERS)} for each in (result, out)
    )
    if odd := sorted(wanted ^ given):
        owner, other = ("out", "the result") if odd[0] in given else ("the result", "out")
        problem = f"{owner} has an array at {odd[0] or 'its top'}, but {other} has none there"
    else:
        problem = "the containers of out, or their fields, are not those of the result"
    return ValueError(f"{problem}. Give out the structure of the result.")


def cannot_replace(name: str, leaf: object) -> TypeError:
    return TypeError(
        f"{name} is {leaf!r}, which cannot be replaced inside a tuple. Use a list, or pass no out."
    )


def no_array_for(name: str, value: object) -> TypeError:
    return TypeError(f"{name} is an array, but the result there is {value!r}. Put None there.")


def aliased_outs(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, but get different results. Give each its own."
    )


def two_gpus(name: str, device: int, first: str, its_device: int) -> ValueError:
    return ValueError(
        f"{name} is on GPU {device}, but {first} is on GPU {its_device}. Keep a call's arrays on "
        "one GPU."
    )


def no_average_in_scan() -> ValueError:
    return ValueError("op is AVG, which scan does not take. Scan the SUM and divide it.")


def overflow(total: int) -> OverflowError:
    return OverflowError(
        f"the ranks' ints come to {total}, which an int64 cannot hold. Pass Python ints on all "
        "ranks, and no out."
    )


def unlike_roots_cut(axis: Any, counts: Any, its_axis: int, lengths: list[int]) -> ValueError:
    return ValueError(
        f"axis is {axis} and counts is {counts}, but the root cuts axis {its_axis} into {lengths}. "
        "Pass the root's values, or leave them out."
    )


def nothing_to_cut() -> ValueError:
    return ValueError("x has no dimension to cut. Pass an array, or a list of one for each rank.")


def list_with_counts() -> ValueError:
    return ValueError("x is a list, whose arrays have their own lengths. Leave counts out.")


def not_one_for_each_rank(argument: str, count: int, size: int) -> ValueError:
    return ValueError(f"{argument} has {count} items. Pass one for each of the {size} ranks.")


def no_block(rank: int, item: object) -> TypeError:
    return TypeError(
        f"x[{rank}] is of type {type(item).__name__}, not an array or a number. To send nothing, "
        "pass an empty array."
    )


def ints_beside_floats() -> TypeError:
    return TypeError("x mixes ints and floats. Give all its numbers one type.")


def blocks_differ(blocks: list[Any]) -> ValueError:
    forms = " and ".join(dict.fromkeys(map(describe, blocks)))
    return ValueError(f"x holds arrays of {forms}. Give them one dtype, and put them in one place.")


def no_room_for_message(nbytes: int, is_kept: bool) -> MemoryError:
    kept = " The message is kept for the next recv." * is_kept
    return MemoryError(f"there is no memory for a message of {nbytes:,} bytes.{kept}")


def wrong_content(src: int, is_object: bool) -> TypeError:
    what, call = ("an object", "recv_object") if is_object else ("an array", "recv")
    return TypeError(f"rank {src} has sent {what}. The message is kept: call {call}.")


def message_is_kept(error: Exception) -> Exception:
    error.args = (f"{error} The message is kept for the next recv.",)
    return error


def out_has_changed() -> Exception:
    return message_is_kept(ValueError("out was changed while its receive was under way."))
