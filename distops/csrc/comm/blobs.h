// Exchanges of bytes whose lengths only their senders know: descriptions, and pickled objects.
#pragma once

#include "comm/call.h"

namespace distops::python {

// Received bytes: a `bytes` if they are few, and otherwise an aligned, writable array.
struct Blob {
  nb::object object;
  std::string_view text;

  void allocate(size_t bytes);
};
using Blobs = SmallVector<Blob, 4>;  // by sender

// Appends a `bytes`, or a list of contiguous buffers, to the last piece. The result keeps them.
nb::object add_parts(Pieces& pieces, nb::handle parts);

// Each rank's one piece goes to `receiver`, or to all. With a `sender`, the others have none, and
// it gets no blob.
struct Sharing {
  int sender = -1, receiver = -1;
  uint64_t expects = 0;
  // Sees the headers first. If it gives a verdict, it has settled the exchange, and no blob comes.
  FunctionRef<std::optional<bool>(const Headers&, Exchange&)> inspect{};
};
void share_blobs(Call& call, Signature signature, const Pieces& own, Blobs& blobs,
                 Sharing sharing = {});

// Piece r goes to rank r.
void swap_blobs(Call& call, Signature signature, const Pieces& own, Blobs& blobs, int sender = -1);
// The same for one number a rank.
void swap_lengths(Call& call, Signature signature, Shape sent, std::span<npy_intp> received);

// Returns every rank's plain data.
nb::list share_data(Call& call, Signature signature, nb::handle data);

}  // namespace distops::python
