// Between the core's transports and those that are written in Python: see transport/contract.py.
#pragma once

#include "comm/call.h"

namespace distops::python {

// The core's own transport if `transport` has one, and otherwise an adapter, which borrows it.
std::unique_ptr<Transport> native_transport(nb::handle transport, int rank, int size);

// Has an Engine move the data of an exchange, between contiguous arrays.
void call_engine(nb::handle engine, Collective collective, const Exchange& exchange, nb::handle src,
                 nb::handle dst);

// The member of ReduceOperation or BitwiseOperation.
nb::handle operation_for(ReduceOp op);

}  // namespace distops::python
