// What the algorithms between hosts need of an engine, which is MPI or libfabric: messages that
// keep their order for each pair and lane.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "transport/futex.h"
#include "transport/piece.h"

namespace distops::net {

enum class Lane { Collectives, Transfers };

// A send or a receive. It stays where it is until it is done or abandoned.
struct Request {
  enum class State { Idle, Pending, Done, Failed };

  bool is_send = false;
  int peer = 0;
  Lane lane = Lane::Collectives;
  char* data = nullptr;
  size_t bytes = 0;       // a receive may get fewer
  void* owner = nullptr;  // of a program's memory: see Piece
  uint64_t handle = 0;    // the engine's
  std::atomic<State> state = State::Idle;

  bool is_unfinished() const { return state == State::Pending || state == State::Failed; }
};

// Holds the memory of a request that has been abandoned.
using Keeper = std::shared_ptr<const void>;

class Wire {
 public:
  struct Break {
    int peer;
    std::string cause;
  };

  virtual ~Wire() = default;

  // These never wait, and any thread may call them. A request that fails is never done: whom to
  // blame is for the control messages to say.
  virtual void post(Request&) = 0;
  virtual bool test(Request&) = 0;
  virtual void abandon(Request&, Keeper) = 0;
  // Whether `peer` may have begun a transfer. Until then, no receive need be kept for it.
  virtual bool has_heard_from(int peer) = 0;
  // Whether the transfers that are done have also left this host, so that they outlast the process.
  virtual bool has_sent_all(int /*peer*/) { return true; }
  virtual void close() {}

  // Returns early if it can tell that there is work.
  virtual void sleep(Clock::duration most) = 0;

  // Whether a request may point at it. Memory that cannot be taken back must have an owner to keep.
  bool may_use(const Piece& piece) const {
    return piece.is_contiguous() && (is_our_own || piece.owner);
  }

  // The first request that failed.
  std::optional<Break> first_break() const {
    const std::lock_guard lock(breaking_);
    return break_;
  }

  // Whether `abandon` ends all use of the memory, and no call waits for a thread of the program.
  const bool is_our_own;
  // How long a wait polls before it sleeps.
  const Clock::duration patience;

 protected:
  Wire(bool is_our_own, Clock::duration patience) : is_our_own(is_our_own), patience(patience) {}

  void note_break(int peer, std::string cause) {
    const std::lock_guard lock(breaking_);
    if (!break_) break_ = {peer, std::move(cause)};
  }

 private:
  mutable std::mutex breaking_;
  std::optional<Break> break_;
};

}  // namespace distops::net
