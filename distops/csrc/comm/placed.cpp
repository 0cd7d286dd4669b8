#include "comm/placed.h"

namespace distops::python {

bool placed_fold(Call& call, Collective collective, Exchange exchange, const Pieces& sources,
                 const Pieces& target, uint64_t wish) {
  Signature signature =
      call.sign(static_cast<int>(exchange.op) << 8 | static_cast<int>(exchange.dtype));
  for (const Piece& piece : std::span<const Piece>(sources)) signature.add(piece.bytes);
  exchange.header = {signature.value(), 0, wish};
  exchange.fold = loops().find_fold(exchange.dtype, exchange.op);
  bool is_common = true;
  const auto settle = [&](const Headers& headers) {
    for (int rank = 0; rank < call.size; ++rank) is_common &= headers[rank].expects == wish;
    return true;
  };
  if (wish) exchange.settle = settle;
  call.exchange(collective, exchange, sources, target);
  return is_common;
}

Pieces& PlacedMove::source(size_t bytes, uint32_t type) {
  if (collective_ == Collective::Alltoall) {
    book(call_.rank, source_count_++, bytes, type, 1);
  } else {
    book(call_.rank, -1, bytes, type, receiver_ >= 0 ? 1 : call_.size - (sender_ >= 0));
  }
  return sources_.next();
}

Pieces& PlacedMove::target(size_t bytes, uint32_t type) {
  book(target_count_++, collective_ == Collective::Alltoall ? call_.rank : -1, bytes, type, -1);
  return targets_.next();
}

void PlacedMove::book(int from, int to, size_t bytes, uint32_t type, int times) {
  if (bytes == 0) return;
  Signature hash = Signature().add(uint64_t(from) << 32 | uint32_t(to)).add(bytes);
  // Odd, so that no multiple of one is 0.
  lengths_ += (static_cast<uint32_t>(hash.value()) | 1) * times;
  types_ += (static_cast<uint32_t>(hash.add(type).value()) | 1) * times;
  has_any_type_ |= type == 0;
}

void PlacedMove::run(bool in_place) {
  const uint64_t books = uint64_t{lengths_} << 32 | types_ << 1 | has_any_type_;
  Exchange exchange{.header = {call_.sign(-11).add(sender_).add(receiver_).value(), 0, books},
                    .receiver = receiver_,
                    .sender = sender_,
                    .in_place = in_place};
  const auto settle = [&](const Headers& headers) {
    uint32_t lengths = 0, types = 0;
    bool has_any_type = false;
    for (int rank = 0; rank < call_.size; ++rank) {
      const uint64_t theirs = headers[rank].expects;
      lengths += theirs >> 32, types += theirs & ~1, has_any_type |= theirs & 1;
    }
    return lengths == 0 && (types == 0 || has_any_type);
  };
  exchange.settle = settle;
  sources_.pad(collective_ == Collective::Alltoall ? call_.size : 1);
  if (!call_.exchange(collective_, exchange, sources_, targets_.pad(call_.size))) call_.disagree();
  call_.finish();
}

}  // namespace distops::python
