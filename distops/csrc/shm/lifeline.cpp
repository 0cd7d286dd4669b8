#include "shm/lifeline.h"

#include <csignal>
#include <system_error>

namespace distops::shm {
namespace {

void wait_for(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) continue;  // a signal
}

}  // namespace

unsigned Lifeline::forks_ = 0;

Lifeline::Lifeline(Seat& seat) : seat_(seat) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks_; });

  pthread_mutexattr_t robust;
  pthread_mutexattr_init(&robust);
  pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&seat.lifeline, &robust);
  pthread_mutexattr_destroy(&robust);
  sem_init(&held_, 0, 0);
  sem_init(&let_go_, 0, 0);

  // The holder inherits a full mask, which leaves signals to threads that can act on them.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(&holder_, nullptr, hold, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error) throw std::system_error(error, std::generic_category(), "starting a thread");
  wait_for(held_);
}

void* Lifeline::hold(void* argument) {
  Lifeline& self = *static_cast<Lifeline*>(argument);
  pthread_mutex_lock(&self.seat_.lifeline);
  self.seat_.presence = Presence::Attached;
  sem_post(&self.held_);
  wait_for(self.let_go_);
  self.seat_.presence = Presence::Closed;
  pthread_mutex_unlock(&self.seat_.lifeline);
  return nullptr;
}

void Lifeline::release() {
  if (released_ || inherited_by_fork()) return;
  released_ = true;
  sem_post(&let_go_);
  pthread_join(holder_, nullptr);
}

Presence probe(Seat& seat) {
  if (seat.presence == Presence::Attached) {
    const int result = pthread_mutex_trylock(&seat.lifeline);
    // Only one prober is told of the death, so it leaves word for the rest.
    if (result == EOWNERDEAD) seat.presence = Presence::Dead;
    if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&seat.lifeline);
  }
  return seat.presence;
}

}  // namespace distops::shm
