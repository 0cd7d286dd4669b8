#include "python/engine.h"

namespace distops::python {
namespace {

std::vector<Piece> cut(nb::handle object, const EngineCall::Counts& counts) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_Check(object.ptr()) || !PyArray_IS_C_CONTIGUOUS(array)) {
    throw std::logic_error("the transport was given something other than a contiguous array");
  }
  const size_t bytes = PyArray_NBYTES(array);
  std::vector<Piece> pieces;
  size_t at = 0;
  for (size_t count : counts.value_or(std::vector{bytes})) {
    pieces.push_back(
        {PyArray_BYTES(array) + std::exchange(at, at + count), count, nullptr, 0, array});
  }
  if (at != bytes) throw std::logic_error("the transport's counts do not fit its array");
  return pieces;
}

}  // namespace

bool EngineCall::run(Transport& transport, int collective) const {
  const std::vector<Piece> sources = cut(src, sent), targets = cut(dst, received);
  Exchange exchange{.header = {0, std::ranges::max(sources, {}, &Piece::bytes).bytes},
                    .sources = sources,
                    .targets = targets,
                    .exclusive = exclusive,
                    .receiver = receiver};
  if (reduction) {
    exchange.dtype = static_cast<DType>(reduction->first);
    exchange.op = static_cast<ReduceOp>(reduction->second);
    exchange.fold = loops().find_fold(exchange.dtype, exchange.op);
    if (!exchange.fold) throw std::logic_error("the transport was given an undefined reduction");
  }
  PythonCaller caller;
  const Status status = transport.run(static_cast<Collective>(collective), exchange, caller);
  caller.hold_gil();
  if (status == Status::Interrupted) throw nb::python_error();
  if (status == Status::Disagreed) throw std::logic_error("the ranks had not agreed on a call");
  return status == Status::Ok;
}

}  // namespace distops::python
