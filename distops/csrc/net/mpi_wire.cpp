#include "net/mpi_wire.h"

#include <thread>

#include "net/library.h"

namespace distops::net {

using enum Request::State;

MpiTraffic::MpiTraffic(const std::string& module, uintptr_t comm, uintptr_t byte, int size)
    : comm_(comm), byte_(byte), sent_(size) {
  const Library library(module);
  library.find("MPI_Isend", send_);
  library.find("MPI_Irecv", receive_);
  library.find("MPI_Test", test_);
  library.find("MPI_Iprobe", probe_);
  library.find("MPI_Cancel", cancel_);
  library.find("MPI_Test_cancelled", was_cancelled_);
  library.find("MPI_Error_string", error_text_);
}

size_t MpiTraffic::settle() {
  std::list<Abandoned> finished;  // a keeper may need the GIL, so it goes after the lock
  const std::lock_guard lock(mutex_);
  // The last first, or it could be matched with the message for one before it.
  for (auto it = abandoned_.rbegin(); it != abandoned_.rend(); ++it) {
    if (!it->is_send && !std::exchange(it->is_cancelled, true)) cancel_(&it->handle);
  }
  for (auto it = abandoned_.begin(); it != abandoned_.end();) {
    const auto one = it++;
    Status status;
    int is_done = 0, is_cancelled = 0;
    const int code = test_(&one->handle, &is_done, &status);
    if (!code && !is_done) continue;
    if (!code) was_cancelled_(&status, &is_cancelled);
    received_ += !one->is_send && !is_cancelled;
    finished.splice(finished.end(), abandoned_, one);
  }
  return abandoned_.size();
}

// MPI moves data only while it is asked, so sleeps begin late.
MpiWire::MpiWire(std::shared_ptr<MpiTraffic> traffic, int rank, std::vector<int> members,
                 std::vector<int> tags)
    : Wire(false, kTick / 2),
      mpi_(std::move(traffic)),
      rank_(rank),
      members_(std::move(members)),
      tags_(std::move(tags)) {}

void MpiWire::post(Request& request) {
  const int member = members_[request.peer];
  const int tag = tags_[request.is_send ? request.peer : rank_] + static_cast<int>(request.lane);
  request.handle = 0, request.state = Pending;
  const int code = (request.is_send ? mpi_->send_ : mpi_->receive_)(
      request.data, static_cast<int>(request.bytes), mpi_->byte_, member, tag, mpi_->comm_,
      &request.handle);
  if (code) return fail(request, code);
  if (request.is_send) mpi_->sent_[member].fetch_add(1, std::memory_order_relaxed);
}

bool MpiWire::test(Request& request) {
  if (request.state != Pending) return request.state == Done;
  MpiTraffic::Status status;
  int is_done = 0;
  if (const int code = mpi_->test_(&request.handle, &is_done, &status)) {
    fail(request, code);
    return false;
  }
  if (!is_done) return false;
  request.state = Done;
  if (!request.is_send) mpi_->received_.fetch_add(1, std::memory_order_relaxed);
  return true;
}

// It calls no MPI, so any thread may, at any time.
void MpiWire::abandon(Request& request, Keeper keeper) {
  if (request.state.exchange(Idle) != Pending) return;
  const std::lock_guard lock(mpi_->mutex_);
  mpi_->abandoned_.push_back({request.handle, request.is_send, false, std::move(keeper)});
}

bool MpiWire::has_heard_from(int peer) {
  MpiTraffic::Status status;
  int is_there = 0;
  const int tag = tags_[rank_] + static_cast<int>(Lane::Transfers);
  return mpi_->probe_(members_[peer], tag, mpi_->comm_, &is_there, &status) || is_there;
}

void MpiWire::sleep(Clock::duration most) { std::this_thread::sleep_for(most); }

void MpiWire::fail(Request& request, int code) {
  char text[1024];
  int length = 0;
  mpi_->error_text_(code, text, &length);
  request.state = Failed;
  note_break(request.peer, "MPI says: " + std::string(text, length));
}

}  // namespace distops::net
