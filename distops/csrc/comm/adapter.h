// Between the core and the Python side of transports: see transport/contract.py.
#pragma once

#include "comm/call.h"

namespace distops::python {

// What moves the data of `transport`, which must outlive it.
std::shared_ptr<Transport> native_transport(nb::handle transport);

// Has an Engine move the data of an exchange, between contiguous arrays.
void call_engine(nb::handle engine, Collective collective, const Exchange& exchange, nb::handle src,
                 nb::handle dst);

// The member of ReduceOperation or BitwiseOperation.
nb::handle operation_for(ReduceOp op);

}  // namespace distops::python
