#include "shm/liveness.h"

#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

namespace distops::shm {

unsigned fork_generation = 0;

namespace {

// The thread, which lives while it holds a mutex.
class Holder {
 public:
  void run(FunctionRef<void()> action, int change) {
    const std::lock_guard one_at_a_time(calling_);
    if (held_ == 0) start();
    std::unique_lock lock(mutex_);
    action_ = action;
    held_ += change;
    changed_.notify_all();
    changed_.wait(lock, [this] { return !action_; });
    lock.unlock();
    if (held_ == 0) thread_.join();
  }

 private:
  void start() {
    // It inherits a full mask, which leaves signals to threads that can act on them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
        &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
    thread_ = std::thread([this] {
      std::unique_lock lock(mutex_);
      do {
        changed_.wait(lock, [this] { return bool(action_); });
        std::exchange(action_, {})();
        changed_.notify_all();
      } while (held_);
    });
  }

  std::mutex calling_, mutex_;
  std::condition_variable changed_;
  FunctionRef<void()> action_;
  int held_ = 0;
  std::thread thread_;
};

// Never destroyed: a process may end while it runs, and a forked child has only its remains.
Holder* holder = (pthread_atfork(nullptr, nullptr,
                                 [] {
                                   ++fork_generation;
                                   holder = new Holder;
                                 }),
                  new Holder);

}  // namespace

void Liveness::attach() {
  pthread_mutexattr_t robust;
  pthread_mutexattr_init(&robust);
  pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &robust);
  pthread_mutexattr_destroy(&robust);
  // Nobody probes it yet. Trying tells a checker of lock order that this never waits.
  holder->run([this] { pthread_mutex_trylock(&mutex); }, 1);
  presence = Presence::Attached;
}

void Liveness::close() {
  presence = Presence::Closed;
  holder->run([this] { pthread_mutex_unlock(&mutex); }, -1);
}

Presence Liveness::probe() {
  if (presence == Presence::Attached) {
    const int result = pthread_mutex_trylock(&mutex);
    // Only one prober is told of the death, so it leaves word for the rest.
    if (result == EOWNERDEAD) presence = Presence::Dead;
    if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&mutex);
  }
  return presence;
}

}  // namespace distops::shm
