// The collectives that only move bytes. Each byte is copied twice: into staging, and out.
#pragma once

#include <span>

#include "shm/channel.h"
#include "shm/pieces.h"

namespace distops::shm {

// In two halves, because a receiver may learn only from the agreement what it will receive.
class Move {
 public:
  // `outgoing` is one piece that any rank may read, or one for each rank.
  Move(Channel& channel, Caller& caller, std::span<const Piece> outgoing);

  // Stages the first chunk and agrees. Afterwards the posted claims hold every rank's extent.
  Status begin(uint64_t signature, uint64_t layout = 0);

  // `incoming` has, for each rank, room for all that it sends here, or is empty to ignore it.
  Status finish(std::span<const Piece> incoming);

 private:
  Status finish_pair(std::span<const Piece> incoming);
  Piece outgoing_to(int rank) const { return outgoing_[lanes_ > 1 ? rank : 0]; }
  void stage(size_t turn);
  size_t stride(size_t extent) const;

  Channel& channel_;
  Caller& caller_;
  const std::span<const Piece> outgoing_;
  const size_t lanes_, lane_bytes_;
  size_t extent_ = 0;
};

}  // namespace distops::shm
