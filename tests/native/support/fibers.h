// Bodies that take turns on one thread. A thousand of them cost far less than threads.
#pragma once

#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace jaxcoll {

class Fibers {
 public:
  explicit Fibers(int count) : fibers_(count) {}

  // Runs `body(index)` on each. Whenever all that are left sleep, `on_deadlock` must wake some.
  void Run(const std::function<void(int)>& body, const std::function<void()>& on_deadlock) {
    current = this;
    body_ = &body;
    unfinished_ = static_cast<int>(fibers_.size());
    for (int index = 0; index < unfinished_; ++index) {
      Prepare(fibers_[index]);
      runnable_.push_back(index);
    }
    while (unfinished_ > 0) {
      if (runnable_.empty()) on_deadlock();
      running_ = runnable_.front();
      runnable_.pop_front();
      swapcontext(&scheduler_, &fibers_[running_].context);
    }
  }

  // The running fiber stops until it is woken.
  void Sleep() {
    fibers_[running_].sleeps = true;
    swapcontext(&fibers_[running_].context, &scheduler_);
  }

  void Wake(int index) {
    if (fibers_[index].sleeps) runnable_.push_back(index);
    fibers_[index].sleeps = false;
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
    bool sleeps = false;
  };

  void Prepare(Fiber& fiber) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, Start, 0);
  }

  static void Start() {
    (*current->body_)(current->running_);
    --current->unfinished_;
  }

  static inline thread_local Fibers* current = nullptr;

  std::vector<Fiber> fibers_;
  std::deque<int> runnable_;
  ucontext_t scheduler_ = {};
  const std::function<void(int)>* body_ = nullptr;
  int running_ = 0, unfinished_ = 0;
};

}  // namespace jaxcoll
