#include "comm/blobs.h"

#include "comm/arguments.h"
#include "comm/encoding.h"
#include "comm/result_memory.h"

namespace distops::python {
namespace {

void make_rooms(Shape lengths, Blobs& blobs, Pieces& targets) {
  for (npy_intp length : lengths) {
    Blob& blob = blobs.emplace_back();
    blob.allocate(length);
    targets.next().add(const_cast<char*>(blob.text.data()), length, blob.object);
  }
}

}  // namespace

void Blob::allocate(size_t bytes) {
  if (bytes < kLongWorkBytes) {
    object = checked(PyBytes_FromStringAndSize(nullptr, bytes));
    text = text_of(object);
    return;
  }
  const npy_intp length = bytes;
  object =
      new_result(reinterpret_cast<PyArray_Descr*>(dtype_for(DType::UInt8).ptr()), {&length, 1});
  text = {PyArray_BYTES(reinterpret_cast<PyArrayObject*>(object.ptr())), bytes};
}

nb::object add_parts(Pieces& pieces, nb::handle parts) {
  if (PyBytes_CheckExact(parts.ptr())) {
    pieces.add(PyBytes_AS_STRING(parts.ptr()), PyBytes_GET_SIZE(parts.ptr()), parts);
    return nb::borrow(parts);
  }
  nb::list views;
  for (nb::handle part : parts) {
    const nb::object view = checked(PyMemoryView_FromObject(part.ptr()));
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
    if (!PyBuffer_IsContiguous(&buffer, 'C')) throw std::logic_error("a part is not contiguous");
    pieces.add(static_cast<char*>(buffer.buf), buffer.len, view);
    views.append(view);
  }
  return views;
}

void share_blobs(Call& call, Signature signature, const Pieces& own, Blobs& blobs,
                 Sharing sharing) {
  const bool receives =
      sharing.receiver < 0 ? call.rank != sharing.sender : call.rank == sharing.receiver;
  Lengths lengths;
  Pieces targets;
  Exchange exchange{.header = {signature.value(), 0, sharing.expects},
                    .receiver = sharing.receiver,
                    .sender = sharing.sender};
  const auto prepare = [&] {
    if (receives) make_rooms(lengths, blobs, targets);
    exchange.targets = targets.pad(call.size);
  };
  const auto settle = [&](const Headers& headers) {
    if (const auto verdict = sharing.inspect ? sharing.inspect(headers, exchange) : std::nullopt) {
      return *verdict;
    }
    size_t total = 0;
    for (int rank = 0; rank < call.size; ++rank) {
      lengths.push_back(headers[rank].bytes);
      total += headers[rank].bytes;
    }
    if (total >= kLargeResultBytes) return false;
    call.caller.hold_gil();
    prepare();
    return true;
  };
  exchange.settle = settle;
  if (call.exchange(Collective::Allgather, exchange, own, targets) || lengths.empty()) return;
  prepare();
  call.exchange(Collective::Allgather, exchange, own, targets);
}

void swap_lengths(Call& call, Signature signature, Shape sent, std::span<npy_intp> received) {
  Pieces sources, targets;
  for (int rank = 0; rank < call.size; ++rank) {
    sources.next().add(reinterpret_cast<char*>(const_cast<npy_intp*>(&sent[rank])), 8);
    targets.next().add(reinterpret_cast<char*>(&received[rank]), 8);
  }
  Exchange exchange{.header = {signature.value()}};
  call.exchange(Collective::Alltoall, exchange, sources, targets);
}

void swap_blobs(Call& call, Signature signature, const Pieces& own, Blobs& blobs, int sender) {
  Lengths sent, received(call.size);
  for (int rank = 0; rank < call.size; ++rank) sent.push_back(own[rank].bytes);
  swap_lengths(call, signature, sent, received);
  Pieces targets;
  make_rooms(received, blobs, targets);
  Exchange exchange{.header = {signature.add(1).value()}, .sender = sender};
  call.exchange(Collective::Alltoall, exchange, own, targets);
}

nb::list share_data(Call& call, Signature signature, nb::handle data) {
  Pieces own;
  const nb::object kept = add_parts(own.next(), marshalled(data));
  Blobs blobs;
  share_blobs(call, signature, own, blobs);
  nb::list all;
  for (const Blob& blob : blobs) all.append(unmarshalled(blob.text));
  return all;
}

}  // namespace distops::python
