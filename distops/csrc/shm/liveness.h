// A rank keeps a robust mutex locked, so that the kernel marks it the moment the process dies. A
// pidfd or a file lock would tell only after the process's memory is freed, which takes a second
// for a few GiB. One thread holds all of a process's, because a caller's thread may end first.
#pragma once

#include <pthread.h>

#include "shm/segment.h"

namespace distops::shm {

struct Liveness {
  pthread_mutex_t mutex;
  std::atomic<Presence> presence;

  void attach();
  void close();
  // Returns the presence, after finding out whether the process has died.
  Presence probe();
};

// Differs between a process and the child that it forks.
extern unsigned fork_generation;

}  // namespace distops::shm
