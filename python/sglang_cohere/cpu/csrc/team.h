// The threads of one call from Python, in one parallel region.
//
// The first thread runs the kernels' own code, and shares their loops. It waits only for threads
// that hold a task, because the server's other processes take turns on the same cores.
#pragma once

#include <omp.h>
#include <sched.h>

#include <atomic>
#include <exception>
#include <vector>

#include "vector.h"

class Team {
 public:
  // Calls `lead(team)` on this thread.
  template <class Lead>
  static void gather(int threads, Lead lead) {
    Team team(threads);
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
    if (omp_get_thread_num() > 0) {
      team.follow(omp_get_thread_num());
    } else {
      try {
        lead(team);
      } catch (...) {
        failure = std::current_exception();
      }
      team.round_ = kDismissed;
    }
    if (failure) std::rethrow_exception(failure);
  }

  int size() const { return members_.size(); }

  // Calls `body(task)` for each task. A thread takes consecutive ones, so that it reads memory in
  // order, and then helps the others with theirs.
  template <class Body>
  void share(int64_t tasks, Body body, bool is_worthwhile = true) {
    if (tasks < 2 || !is_worthwhile) {
      for (int64_t task = 0; task < tasks; ++task) body(task);
      return;
    }
    body_ = &body;
    run_ = [](void* own, int64_t task) { (*static_cast<Body*>(own))(task); };
    for (int i = 0; i < size(); ++i) {
      members_[i].next.store(ceil_div(i * tasks, size()), std::memory_order_relaxed);
      members_[i].end = ceil_div((i + 1) * tasks, size());
    }
    ++round_;
    take_tasks(0);
    ++round_;
    for (const Member& member : members_) wait_until([&] { return !member.is_busy; });
  }

 private:
  static constexpr int64_t kDismissed = -1;
  // Tens of microseconds. After that, the thread that is waited for may need this very core.
  static constexpr int kSpins = 1 << 15;

  struct alignas(kCacheLine) Member {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
    alignas(kCacheLine) std::atomic<bool> is_busy{false};
  };

  explicit Team(int threads) : members_(threads) {}

  template <class Condition>
  static void wait_until(Condition holds) {
    for (int spins = 0; !holds();)
      if (spins < kSpins) {
        ++spins;
      } else {
        sched_yield();
      }
  }

  void follow(int number) {
    for (int64_t round = 0, done = 0;; done = round) {
      wait_until([&] { return (round = round_) != done && round % 2; });
      if (round == kDismissed) return;
      members_[number].is_busy = true;
      // Either the leader now sees that this thread is busy, or this thread sees the round closed.
      if (round_ == round) take_tasks(number);
      members_[number].is_busy = false;
    }
  }

  void take_tasks(int number) {
    for (int i = 0; i < size(); ++i) {
      Member& owner = members_[(number + i) % size()];
      for (int64_t task; owner.next < owner.end && (task = owner.next++) < owner.end;)
        run_(body_, task);
    }
  }

  std::vector<Member> members_;
  void (*run_)(void*, int64_t) = nullptr;
  void* body_ = nullptr;
  // Odd while a loop's tasks may be taken.
  alignas(kCacheLine) std::atomic<int64_t> round_{0};
};
