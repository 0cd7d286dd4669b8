// What the communicator needs of a way of moving bytes. shm/ implements it for one host, and net/
// for several. Joining and leaving are in Python: see transport/contract.py.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "transport/function_ref.h"
#include "transport/piece.h"

namespace distops {

// The program around a call. In Python these are the GIL and the signal handlers.
class Caller {
 public:
  virtual void before_long_work() = 0;
  virtual bool wants_to_stop() = 0;
  // Asked in place of that at each tick of a collective's wait for the `late` ranks.
  virtual bool keeps_waiting(double /*waited*/, double /*timeout*/, std::span<const int> /*late*/) {
    return !wants_to_stop();
  }

 protected:
  ~Caller() = default;
};

// Up to this a call keeps the GIL unless it has to wait.
constexpr size_t kLongWorkBytes = 64 << 10;

// A hash of what must be equal on all ranks.
class Signature {
 public:
  Signature& add(uint64_t word) {
    const unsigned __int128 product =
        static_cast<unsigned __int128>(hash_ ^ word) * 0x9e3779b97f4a7c15u;
    hash_ = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    return *this;
  }
  Signature& add(std::string_view text) {
    add(text.size());
    uint64_t word = 0;
    if (text.size() < 8) {
      for (char byte : text) word = word << 8 | static_cast<unsigned char>(byte);
      return add(word);
    }
    for (size_t at = 0; at < text.size(); at += 8) {
      std::memcpy(&word, text.data() + std::min(at, text.size() - 8), 8);
      add(word);
    }
    return *this;
  }
  uint64_t value() const { return hash_; }

 private:
  uint64_t hash_ = 0x243f6a8885a308d3u;
};

// What a rank says of its call. It travels with the first data.
struct Header {
  uint64_t signature = 0;
  uint64_t bytes = 0;    // of its longest source
  uint64_t expects = 0;  // of the others, in the collective's own terms

  bool operator==(const Header&) const = default;
};

// Every rank's header, where the transport received it.
struct Headers {
  const char* first;
  size_t stride;
  int rank;
  const Header& own;  // a peer's read may have taken the posted copy from this core's cache

  const Header& operator[](int at) const {
    return at == rank ? own : *reinterpret_cast<const Header*>(first + at * stride);
  }
};

enum class Status {
  Ok,
  Disagreed,    // the signatures differ; every rank knows, and none has written a target
  Declined,     // likewise, by `Exchange::settle`
  Broken,       // for good, and for all ranks
  Interrupted,  // the caller asked to stop, which broke the transport
};

// One collective of a transport. A target is its source's very memory, or apart from all sources.
struct Exchange {
  Header header;
  std::span<const Piece> sources{};  // one; in reduce_scatter and alltoall, one for each rank
  std::span<const Piece> targets{};  // of a reduction, one; otherwise one for each rank

  DType dtype = DType::UInt8;
  ReduceOp op = ReduceOp::Sum;
  Fold fold = nullptr;
  bool exclusive = false;  // of a scan, which then leaves rank 0's target alone

  int receiver = -1;      // of a gather: the only rank with targets
  int sender = -1;        // of a broadcast or a scatter: the only rank with sources
  bool in_place = false;  // of an alltoall: each target is the source for that rank

  // If set, it is given the headers once their signatures are found equal. It may set `targets`.
  // It gives the same answer on all ranks: whether to go on.
  FunctionRef<bool(const Headers&)> settle{};
  // If set, a little work that can hide in the wait for the peers' headers.
  FunctionRef<void()> meanwhile{};

  Status verdict(const Headers& headers, int size) {
    for (int rank = 0; rank < size; ++rank) {
      if (headers[rank].signature != header.signature) return Status::Disagreed;
    }
    return !settle || std::exchange(settle, {})(headers) ? Status::Ok : Status::Declined;
  }
};

// What goes ahead of a message's data.
struct Envelope {
  enum class Content : uint8_t {
    Array,
    Object,
    Request,  // to send an array that lies elsewhere: the receiver answers it as it arrives
    Elements  // of no shape, as in MPI. A description that begins with 0 stands for any type.
  };
  int64_t tag = 0;
  size_t bytes = 0;
  Content content = Content::Array;
  std::string description;
};

// A message of up to this size may be copied, so that its sender need not wait for room.
constexpr size_t kEagerBytes = 16 << 10;

// Memory for a message that has no other place.
struct Block {
  std::shared_ptr<char> memory;
  Piece piece;
};

enum class Collective { Allreduce, Scan, ReduceScatter, Allgather, Alltoall };

enum class Progress { None, Some, Done };

using CallName = std::array<char, 24>;

class Transport {
 public:
  virtual ~Transport() = default;

  // Every collective begins by exchanging headers, whichever one each rank is in. A barrier, a
  // broadcast and a gather are allgathers; a reduce is a reduce_scatter; a scatter is an alltoall.
  virtual Status allreduce(Exchange&, Caller&) = 0;
  virtual Status scan(Exchange&, Caller&) = 0;
  virtual Status reduce_scatter(Exchange&, Caller&) = 0;
  virtual Status allgather(Exchange&, Caller&) = 0;
  virtual Status alltoall(Exchange&, Caller&) = 0;
  Status run(Collective collective, Exchange& exchange, Caller& caller) {
    static constexpr Status (Transport::* kMethods[])(Exchange&, Caller&) = {
        &Transport::allreduce, &Transport::scan, &Transport::reduce_scatter, &Transport::allgather,
        &Transport::alltoall};
    // Indexed inside the call, GCC 12 with UBSan takes the wrong one.
    const auto method = kMethods[static_cast<int>(collective)];
    return (this->*method)(exchange, caller);
  }

  // Messages keep their order for each pair. These never wait. One thread at a time calls them, and
  // repeats a call until it is done before it makes the next for that peer and direction. `is_busy`
  // says that the sender has other work than to copy. Up to kEagerBytes, the data may lie elsewhere
  // when the call is repeated.
  virtual Progress try_send(int peer, const Envelope&, const Piece&, bool is_busy, Caller&) = 0;
  virtual Progress probe(int peer, Envelope&, Caller&) = 0;
  virtual Progress try_recv(int peer, const Piece&, Caller&) = 0;
  virtual Block allocate(size_t bytes, Caller&);
  // The messages under way are given up, and their memory is about to go.
  virtual void stop_transfers(Caller&) {}

  // Calls `ready` whenever messages may be able to move, until it is true or a tick has passed.
  // Any number of threads may wait. `notify` has them call it.
  virtual void wait(FunctionRef<bool()> ready, bool spins, Caller&) = 0;
  virtual void notify() {}

  // Records that a call begins, for the report of a timeout. False if the transport is broken.
  virtual bool enter(const CallName&, bool is_collective) = 0;

  // Whether an element's fold is the same, whatever else is folded with it.
  virtual bool folds_in_rank_order() const { return false; }

  // These are for a rank that closes, which probes every peer if the first is true. The second is
  // whether a peer has gone without such a look at all that was sent to it.
  virtual bool may_have_messages() { return true; }
  virtual bool has_left_unread(int /*peer*/) { return false; }
};

}  // namespace distops
