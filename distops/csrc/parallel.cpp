#include "parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "float_mode.h"

namespace distops {
namespace {

using Clock = std::chrono::steady_clock;

// Kernels come in runs, and a wake-up costs as much as a megabyte of work.
constexpr std::chrono::microseconds kStayAwakeFor{200};

class Job {
 public:
  Job(size_t count, size_t threads, void (*task)(const void*, size_t), const void* context)
      : count_(count), threads_(threads), task_(task), context_(context) {}

  // Takes runs of neighbouring tasks, which read neighbouring memory, and shorter runs near the
  // end.
  void work() {
    StandardFloatMode mode;
    for (size_t first = next_; first < count_;) {
      const size_t end = first + std::max<size_t>(1, (count_ - first) / (2 * threads_));
      if (!next_.compare_exchange_weak(first, end)) continue;
      for (; first < end; ++first) task_(context_, first);
    }
  }

  size_t threads() const { return threads_; }

 private:
  const size_t count_, threads_;
  void (*const task_)(const void*, size_t);
  const void* const context_;
  std::atomic<size_t> next_ = 0;
};

// Never destroyed: its threads sleep until the process ends.
class Pool {
 public:
  void run(Job& job) {
    const std::unique_lock owner(in_use_, std::try_to_lock);
    if (!owner) return job.work();
    grow(job.threads() - 1);
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      ++jobs_;
    }
    posted_.notify_all();
    job.work();
    {
      const std::lock_guard lock(mutex_);
      job_ = nullptr;  // a worker that wakes only now stays out
    }
    while (working_ > 0) sched_yield();
  }

 private:
  void grow(size_t wanted) {
    if (workers_ >= wanted) return;
    // Workers inherit a full mask, which leaves signals to threads that can act on them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // Fewer threads give the same result.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void serve(size_t number) {
    for (size_t seen = 0;;) {
      const Clock::time_point bedtime = Clock::now() + kStayAwakeFor;
      while (jobs_ == seen && Clock::now() < bedtime) sched_yield();
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return jobs_ != seen; });
      seen = jobs_;
      Job* const job = job_;
      if (!job || number >= job->threads()) continue;
      ++working_;
      lock.unlock();
      job->work();
      --working_;
    }
  }

  std::mutex in_use_, mutex_;
  std::condition_variable posted_;
  Job* job_ = nullptr;
  size_t workers_ = 0;
  std::atomic<size_t> jobs_ = 0, working_ = 0;
};

Pool* pool = new Pool;
// A forked child has none of the threads, and may have inherited the locks held.
const int renews_after_fork = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
std::atomic<int> thread_count = 1;

}  // namespace

int threads() { return thread_count; }
void set_threads(int count) { thread_count = std::max(count, 1); }

void run_tasks(size_t count, void (*task)(const void*, size_t), const void* context) {
  if (const size_t usable = std::min<size_t>(count, threads()); usable > 1) {
    Job job(count, usable, task, context);
    return pool->run(job);
  }
  StandardFloatMode mode;
  for (size_t index = 0; index < count; ++index) task(context, index);
}

}  // namespace distops
