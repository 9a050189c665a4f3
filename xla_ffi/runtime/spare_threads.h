// Runs each task at once, on an idle thread or else a new one, so that no task waits for another.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxcoll {

// Its threads last as long as the process, so it must too.
class SpareThreads {
 public:
  ~SpareThreads() = delete;

  void Submit(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    const bool has_idle = idle_ >= tasks_.size();
    lock.unlock();
    has_idle ? submitted_.notify_one() : std::thread([this] { Serve(); }).detach();
  }

 private:
  void Serve() {
    pthread_setname_np(pthread_self(), "jaxcoll-spare");
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      ++idle_;
      submitted_.wait(lock, [&] { return !tasks_.empty(); });
      --idle_;
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
};

}  // namespace jaxcoll
