// Runs a kernel's blocks in turn, and a block's threads as fibers that switch at barriers.

#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#define GRID_RUNNER
#include "_rawkernel_shim.h"

namespace {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16;

struct Fiber {
  jmp_buf place;
  bool made, waiting;
  alignas(64) char stack[kStackBytes];
} fibers[kMostThreads];

jmp_buf scheduler;
void barrier();
Grid grid{{}, {}, barrier};
void (*body)(Grid*, char**);
char** arguments;

void pause(bool at_barrier) {
  Fiber& fiber = fibers[grid.thread.x];
  fiber.waiting = at_barrier;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void barrier() { pause(true); }

void live() {
  for (;;) {
    body(&grid, arguments);
    pause(false);
  }
}

// ucontext only starts a fiber, since each of its switches costs a system call.
[[gnu::noinline]] void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.made) _longjmp(fiber.place, 1);
  fiber.made = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, kStackBytes};
  makecontext(&context, live, 0);
  setcontext(&context);
}

}  // namespace

// Returns false if some threads of a block ended while others waited at a barrier.
extern "C" bool run_grid(void (*thread)(Grid*, char**), char** given, unsigned blocks,
                         unsigned threads) {
  body = thread;
  arguments = given;
  // The order changes from block to block and call to call, so a kernel cannot lean on one.
  static unsigned calls;
  const bool blocks_descend = ++calls & 1;
  for (unsigned b = 0; b < blocks; ++b) {
    grid.block.x = blocks_descend ? blocks - 1 - b : b;
    for (unsigned waiting = threads; waiting;) {
      waiting = 0;
      for (unsigned t = 0; t < threads; ++t) {
        grid.thread.x = (b + calls / 2) & 1 ? threads - 1 - t : t;
        resume(fibers[grid.thread.x]);
        waiting += fibers[grid.thread.x].waiting;
      }
      if (waiting && waiting < threads) {
        for (Fiber& fiber : fibers) fiber.made = false;
        return false;
      }
    }
  }
  return true;
}
