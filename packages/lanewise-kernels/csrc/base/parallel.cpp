#include "base/parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

namespace lanewise::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A thread inherits its creator's rounding and flushing of subnormals. XLA's threads flush and
// torch's do not, and both share our pool, so a worker takes its caller's mode for each job.
class FloatingPointMode {
 public:
  explicit FloatingPointMode(const std::fenv_t& wanted) {
    std::fegetenv(&own_);
    std::fesetenv(&wanted);
  }
  ~FloatingPointMode() { std::fesetenv(&own_); }

 private:
  std::fenv_t own_;
};

class Job {
 public:
  Job(int64_t tasks, int workers, TaskFn fn, void* context)
      : tasks_(tasks), workers_(workers), fn_(fn), context_(context) {
    std::fegetenv(&callers_mode_);
  }

  // Takes tasks until none is left, and returns whether it got any. Any thread may call it.
  bool work() noexcept {
    const int worker = next_worker_++;
    int64_t task = worker < workers_ ? next_task_++ : tasks_;
    if (task >= tasks_) return false;
    const FloatingPointMode mode(callers_mode_);
    try {
      for (; task < tasks_; task = next_task_++) fn_(context_, task, worker);
    } catch (...) {
      next_task_ = tasks_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    return true;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  const int workers_;
  const TaskFn fn_;
  void* const context_;
  std::fenv_t callers_mode_;
  std::atomic<int64_t> next_task_{0};
  std::atomic<int> next_worker_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

// When no core is idle, Linux wakes a thread beside its waker, where it can only take turns with
// it. A share of any other core is worth more. The thread's affinity is as before on return.
void move_away_from(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}

// Threads of our own, for callers without OpenMP and for forked children. Never destroyed.
class Pool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock in_use(in_use_, std::try_to_lock);
    if (!in_use) return void(job.work());  // Another caller already keeps the cores busy.
    grow(helpers);
    {
      std::lock_guard lock(mutex_);
      job_ = &job;
      callers_core_ = sched_getcpu();
      seats_ = helpers;
    }
    wake_.notify_all();
    job.work();
    {
      std::lock_guard lock(mutex_);
      seats_ = 0;
    }
    spin_until([&] { return working_ == 0; });
    std::unique_lock lock(mutex_);
    done_.wait(lock, [&] { return working_ == 0; });
  }

 private:
  // The phases of one kernel follow each other within microseconds, less than a wake-up takes.
  // It does not yield, which would give a whole time slice to any process that shares the core.
  template <class Condition>
  static void spin_until(Condition condition) {
    for (const auto end = Clock::now() + 100us; !condition() && Clock::now() < end;) {
    }
  }

  void grow(int helpers) {
    try {
      for (; size_ < helpers; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit, the threads that exist do all the tasks.
    }
  }

  void serve() {
    for (;;) {
      spin_until([&] { return seats_ > 0; });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return seats_ > 0; });
      const int callers_core = callers_core_;
      lock.unlock();
      move_away_from(callers_core);
      lock.lock();
      if (seats_ == 0) continue;
      --seats_;
      ++working_;
      Job* job = job_;
      lock.unlock();
      job->work();
      lock.lock();
      if (--working_ == 0) done_.notify_one();
    }
  }

  std::mutex in_use_, mutex_;
  std::condition_variable wake_, done_;
  Job* job_ = nullptr;
  std::atomic<int> seats_{0}, working_{0};
  int size_ = 0, callers_core_ = -1;
};

// Whether this process was forked before this library was loaded (the kernel's PF_FORKNOEXEC).
bool loaded_in_forked_child() {
  std::ifstream file("/proc/self/stat");
  std::string line, skipped;
  std::getline(file, line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return flags & 0x40;
}

// A child inherits no threads: GNU OpenMP would wait for them for ever, and so would the old pool.
bool forked = loaded_in_forked_child();
Pool* pool = new Pool;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  forked = true;
  pool = new Pool;
});

// GNU's, LLVM's and Intel's runtimes all export this entry point.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
OpenMpParallel loaded_openmp() {
  static const auto entry = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return entry;
}

// OpenMP's threads wait for one another by spinning. Where another process takes a core, two of
// them share one, and each loop lasts whole time slices longer than its work. Our pool sleeps
// instead, and does not wait for a thread that took no task. So it takes over while loops end late.
class BorrowedTeam {
 public:
  bool is_held_up() const { return Clock::now() < avoided_until_.load(); }

  void run(Job& job, int threads) {
    struct Region {
      Job& job;
      std::atomic<Clock::time_point> work_ended{};
    } region{job};
    const auto work = [](void* context) {
      Region& region = *static_cast<Region*>(context);
      if (region.job.work()) region.work_ended = Clock::now();
    };
    // Always the full team: GNU OpenMP ends the threads that a smaller one leaves out.
    loaded_openmp()(work, &region, threads, 0);
    record(Clock::now() - region.work_ended.load() > kLate);
  }

 private:
  // Callers may race here, which at worst loses one loop's record.
  void record(bool late) {
    const uint8_t recent = late_loops_ << 1 | late;
    late_loops_ = recent;
    if (!recent) avoided_for_ = kFirstAvoidedFor;
    if (!late || std::popcount(recent) < 2) return;
    // Each new try costs a time slice or two, so tries get rarer for as long as they fail.
    avoided_until_ = Clock::now() + avoided_for_.load();
    avoided_for_ = std::min(2 * avoided_for_.load(), kLongestAvoidedFor);
  }

  // Waking a thread on an idle core takes a tenth of this; a time slice takes longer.
  static constexpr auto kLate = 750us;
  static constexpr Clock::duration kFirstAvoidedFor = 250ms, kLongestAvoidedFor = 4s;
  std::atomic<uint8_t> late_loops_{0};  // A bit for each of the last eight.
  std::atomic<Clock::duration> avoided_for_{kFirstAvoidedFor};
  std::atomic<Clock::time_point> avoided_until_{};
} borrowed;

}  // namespace

void run_tasks(Team team, int64_t tasks, TaskFn fn, void* context) {
  const int workers = static_cast<int>(std::min<int64_t>(team.threads, tasks));
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) fn(context, task, 0);
    return;
  }
  Job job(tasks, workers, fn, context);
  if (team.borrow_openmp && !forked && loaded_openmp() && !borrowed.is_held_up()) {
    borrowed.run(job, team.threads);
  } else {
    pool->run(job, workers - 1);
  }
  job.rethrow();
}

}  // namespace lanewise::detail
