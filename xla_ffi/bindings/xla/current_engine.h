// The engine of one type that the handlers use. A call keeps its own reference while it runs.
#pragma once

#include <memory>
#include <mutex>

namespace jaxcoll {

template <typename T>
class CurrentEngine {
 public:
  static void Set(std::shared_ptr<T> engine) {
    const std::lock_guard lock(instance().mutex_);
    instance().engine_.swap(engine);  // The old one is freed after the lock is.
  }

  // Null if there is none.
  static std::shared_ptr<T> Get() {
    const std::lock_guard lock(instance().mutex_);
    return instance().engine_;
  }

 private:
  // Never destroyed: XLA's threads may still be in a call while the process exits.
  static CurrentEngine& instance() {
    static CurrentEngine& current = *new CurrentEngine;
    return current;
  }

  std::mutex mutex_;
  std::shared_ptr<T> engine_;
};

}  // namespace jaxcoll
