// Runs tasks in order: one participant's long calls, so that XLA's threads can compute meanwhile.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxcoll {

class ProgressThread {
 public:
  ProgressThread() : thread_([this] { Serve(); }) {}
  ~ProgressThread() {
    Submit(nullptr);
    thread_.join();
  }

  // A task may submit another.
  void Submit(std::function<void()> task) {
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    submitted_.notify_one();
  }

 private:
  static void RequestShortSlices();

  void Serve() {
    RequestShortSlices();
    while (const std::function<void()> task = Take()) task();
  }

  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    submitted_.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<std::function<void()>> tasks_;
  std::thread thread_;
};

}  // namespace jaxcoll
