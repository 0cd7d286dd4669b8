// A Wire on the MPI library that mpi4py has loaded. It needs no header: handles are integers or
// pointers, which are passed alike. All wires share one MPI communicator, and differ by their tags.
#pragma once

#include <list>
#include <vector>

#include "net/wire.h"

namespace distops::net {

// The messages of all wires on one MPI communicator, which must be empty before it is freed.
class MpiTraffic {
 public:
  // `module` is the path of mpi4py's. The handles are of a communicator and of MPI_BYTE.
  MpiTraffic(const std::string& module, uintptr_t comm, uintptr_t byte, int size);

  std::vector<uint64_t> sent() const { return {sent_.begin(), sent_.end()}; }
  uint64_t received() const { return received_; }
  // Works on the abandoned requests, and returns how many are left. The thread must be fit for MPI.
  size_t settle();

 private:
  friend class MpiWire;
  struct Status {
    alignas(16) char bytes[64];
  };
  struct Abandoned {
    uint64_t handle;
    bool is_send, is_cancelled;
    Keeper keeper;
  };
  using Start = int (*)(void*, int, uintptr_t, int, int, uintptr_t, uint64_t*);

  Start send_, receive_;
  int (*test_)(uint64_t*, int*, Status*);
  int (*probe_)(int, int, uintptr_t, int*, Status*);
  int (*cancel_)(uint64_t*);
  int (*was_cancelled_)(Status*, int*);
  int (*error_text_)(int, char*, int*);
  const uintptr_t comm_, byte_;
  std::vector<std::atomic<uint64_t>> sent_;
  std::atomic<uint64_t> received_ = 0;
  std::mutex mutex_;
  std::list<Abandoned> abandoned_;
};

class MpiWire final : public Wire {
 public:
  // Each member has a rank in MPI's communicator, and receives under its tag and the next.
  MpiWire(std::shared_ptr<MpiTraffic> traffic, int rank, std::vector<int> members,
          std::vector<int> tags);

  void post(Request& request) override;
  bool test(Request& request) override;
  void abandon(Request& request, Keeper keeper) override;
  bool has_heard_from(int peer) override;
  void sleep(Clock::duration most) override;

 private:
  void fail(Request& request, int code);

  const std::shared_ptr<MpiTraffic> mpi_;
  const int rank_;
  const std::vector<int> members_, tags_;
};

}  // namespace distops::net
