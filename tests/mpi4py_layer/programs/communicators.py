"""Steps that return a new communicator, or COMM_NULL, for later steps to use."""

from mpi4py import MPI
from mpi4py_layer.programs.transfers import exchange


def _logged(step, comm):
    if comm == MPI.COMM_NULL:
        step.log("made none")
    else:
        members = comm.allgather(MPI.COMM_WORLD.rank)
        step.log("made", type(comm).__name__, "as", comm.rank, "of", members)
    return comm


def dup(step):
    return _logged(step, step.comm.Dup())


def split(step):
    key = step.own.randint(-1, 2)
    if step.shared.random() < 0.2:
        return _logged(step, step.comm.Split_type(MPI.COMM_TYPE_SHARED, key))
    return _logged(step, step.comm.Split(step.own.choice([0, 0, 0, 7, 7, MPI.UNDEFINED]), key))


def create(step):
    members = step.shared.sample(range(step.size), step.shared.randint(1, step.size))
    group = step.owns(step.owns(step.comm.Get_group()).Incl(members))
    if step.shared.random() < 0.5:
        return _logged(step, step.comm.Create(group))
    return _logged(step, step.comm.Create_group(group) if step.rank in members else MPI.COMM_NULL)


def cartesian(step):
    rng = step.shared
    dims = MPI.Compute_dims(max(1, step.size - (rng.random() < 0.2)), rng.randint(1, 3))
    rng.shuffle(dims)
    cart = _logged(step, step.comm.Create_cart(dims, [rng.random() < 0.5 for _ in dims]))
    if cart == MPI.COMM_NULL:
        return cart
    step.log(cart.Get_topo(), [cart.Get_coords(rank) for rank in range(cart.size)])
    parent, step.comm = step.comm, cart
    for axis in range(len(dims)):
        source, dest = cart.Shift(axis, rng.randint(-2, 2))
        exchange(step, dest, source)
    step.comm = parent
    if rng.random() < 0.5:
        return cart
    kept = rng.randrange(len(dims))
    sub = step.owns(cart).Sub([axis == kept or rng.random() < 0.5 for axis in range(len(dims))])
    step.log(sub.Get_topo())
    return _logged(step, sub)


STEPS = [dup, split, split, create, cartesian, cartesian]
