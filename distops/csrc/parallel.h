// The kernels' threads.
#pragma once

#include <cstddef>

namespace distops {

// Below this many bytes, waking another thread costs more than it saves.
constexpr size_t kParallelBytes = 256 << 10;

int threads();
void set_threads(int count);

void run_tasks(size_t count, void (*task)(const void* context, size_t index), const void* context);

// Calls task(i) for each i below `count`, in the standard float mode, on this thread and the
// pool's. Results may not depend on which thread runs a task, and tasks may not throw. While
// another thread has the pool, all run here.
template <class Task>
void parallel_for(size_t count, const Task& task) {
  run_tasks(
      count, [](const void* context, size_t index) { (*static_cast<const Task*>(context))(index); },
      &task);
}

}  // namespace distops
