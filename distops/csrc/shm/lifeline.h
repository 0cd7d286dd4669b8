#pragma once

#include <semaphore.h>

#include "shm/segment.h"

namespace distops::shm {

// Keeps a seat's robust mutex locked, so that the kernel marks it the moment the process dies.
// A pidfd or a file lock would tell only after the process's memory is freed, which takes a second
// for a few GiB. A thread of its own holds the mutex because the caller's thread may end first.
class Lifeline {
 public:
  explicit Lifeline(Seat& seat);
  ~Lifeline() { release(); }
  Lifeline(const Lifeline&) = delete;

  // Marks the seat closed. In a forked child it does nothing: the seat is the parent's.
  void release();
  bool inherited_by_fork() const { return forks_at_birth_ != forks_; }

 private:
  static void* hold(void* self);

  static unsigned forks_;
  const unsigned forks_at_birth_ = forks_;
  Seat& seat_;
  pthread_t holder_;
  sem_t held_, let_go_;
  bool released_ = false;
};

// Returns the seat's presence, after finding out whether its process has died.
Presence probe(Seat& seat);

}  // namespace distops::shm
