// SPDX-License-Identifier: Apache-2.0
#include "exchange/job_queue.hpp"

#include "backend/runtime.hpp"
#include "comm/link.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

namespace fusestep::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// Leaks a buffer, communicator or thread that a library we cannot stop may still be using.
void keep_for_ever(std::shared_ptr<const void> object) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(object));
}

}  // namespace

/// Only the thread that drives the queue uses the pipeline and `started`.
struct JobQueue::Shared {
  std::shared_ptr<Pipeline> pipeline;
  std::optional<Device> second_thread;
  std::string name;
  std::chrono::milliseconds patience;
  Ticket started = 0;

  std::atomic<bool> is_awaited = false;
  std::atomic<bool> must_stop = false;
  std::atomic<std::int64_t> moves = 0;

  std::mutex mutex{};
  std::condition_variable changed{};
  std::deque<Job> waiting{};
  Ticket submitted = 0;
  Ticket ended = 0;
  Ticket succeeded = 0;
  Ticket latest_weights = 0;
  std::optional<Failure> failure{};
  bool has_stopped = false;

  /// While the caller computes, polling without a rest would take a core from it.
  void pause() const {
    if (must_stop) throw FailedElsewhere("the optimizer has ended");
    if (!second_thread) return;
    if (is_awaited) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  std::optional<Job> next_job() {
    std::unique_lock lock(mutex);
    if (waiting.empty()) return {};
    Job& job = waiting.front();  // only this thread removes it, and a deque does not move it
    lock.unlock();
    if (job.may_start && !job.may_start()) return {};
    lock.lock();
    std::optional<Job> taken = std::move(job);
    waiting.pop_front();
    return taken;
  }

  void advance(const Device& device) {
    bool has_moved = pipeline->advance(device);
    if (const std::optional<Job> job = pipeline->has_room() ? next_job() : std::nullopt) {
      pipeline->start(device, *job, [this] { pause(); });
      ++started;
      has_moved = true;
    }
    if (!has_moved) return pause();
    ++moves;
    const Ticket now_ended = started - pipeline->open_jobs();
    if (now_ended == ended) return;
    if (second_thread) {
      for (const auto has_ended = device.mark_work(); !has_ended(); pause()) {
        pipeline->check_stream();
      }
    }
    const std::scoped_lock lock(mutex);
    succeeded = ended = now_ended;
    changed.notify_all();
  }

  void give_up(const Failure& cause) {
    pipeline->give_up(cause.is_own ? cause.text : "");
    keep_for_ever(pipeline);
    const std::scoped_lock lock(mutex);
    if (!failure) failure = cause;
    waiting.clear();
    ended = submitted;
    changed.notify_all();
  }

  /// Returns whether all is well.
  bool take_turn(const Device& device) {
    try {
      advance(device);
      return true;
    } catch (const FailedElsewhere& error) {
      give_up({error.what(), false});
    } catch (const std::exception& error) {
      give_up({name + error.what(), true});
    }
    return false;
  }

  void run(const Device& device) {
    std::unique_lock lock(mutex);
    for (bool is_sound = true; is_sound;) {
      changed.wait(lock, [&] { return must_stop || ended < submitted; });
      if (ended == submitted) break;
      lock.unlock();
      is_sound = take_turn(device);
      lock.lock();
    }
    has_stopped = true;
    changed.notify_all();
  }
};

JobQueue::JobQueue(std::unique_ptr<Pipeline> pipeline, std::optional<Device> second_thread,
                   std::string name, std::int64_t patience_ms)
    : shared_(new Shared{std::move(pipeline), std::move(second_thread), std::move(name),
                         std::chrono::milliseconds(patience_ms)}),
      process_(getpid()) {
  if (const std::optional<Device>& device = shared_->second_thread) {
    thread_ = std::make_unique<std::thread>([shared = shared_, &device = *device] {
      if (const std::optional<int> gpu = device.gpu()) backend::set_current_gpu(*gpu);
      shared->run(device);
    });
  }
}

JobQueue::~JobQueue() { close(); }

const Pipeline& JobQueue::pipeline() const { return *shared_->pipeline; }

void JobQueue::replace_pipeline(std::unique_ptr<Pipeline> pipeline) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->pipeline = std::move(pipeline);
}

JobQueue::Ticket JobQueue::submit(Job job) {
  Shared& shared = *shared_;
  const std::scoped_lock lock(shared.mutex);
  if (shared.failure || shared.must_stop) return shared.ended = ++shared.submitted;
  if (job.kind != Job::Kind::reduce) shared.latest_weights = shared.submitted + 1;
  shared.waiting.push_back(std::move(job));
  shared.changed.notify_all();
  return ++shared.submitted;
}

bool JobQueue::wait(const Device& device, Ticket ticket) {
  Shared& shared = *shared_;
  if (!shared.second_thread) {
    while (shared.ended < ticket) shared.take_turn(device);
    return shared.succeeded >= ticket;
  }
  std::unique_lock lock(shared.mutex);
  shared.is_awaited = true;
  shared.changed.wait(lock, [&] { return shared.ended >= ticket || !thread_; });
  shared.is_awaited = false;
  return shared.succeeded >= ticket;
}

void JobQueue::wait_for_all(const Device& device) { wait(device, shared_->submitted); }

std::optional<JobQueue::Failure> JobQueue::failure() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->failure;
}

void JobQueue::fail(const std::string& text) {
  {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->failure) return;
    shared_->failure = {text, false};
    shared_->patience = {};
  }
  close();
  shared_->pipeline->give_up("");
  keep_for_ever(shared_->pipeline);  // another rank's messages may still come
}

void JobQueue::close() {
  if (!thread_) return;
  Shared& shared = *shared_;
  if (getpid() != process_) {  // a fork has no such thread
    keep_for_ever(std::move(thread_));
    return keep_for_ever(shared_);
  }
  std::unique_lock lock(shared.mutex);
  shared.is_awaited = true;
  const auto is_idle = [&] { return shared.ended == shared.submitted; };
  for (std::int64_t seen = -1; !is_idle() && std::exchange(seen, shared.moves) != shared.moves;) {
    // If only reductions are left, wait much less: no step will use their sums, and the other ranks
    // may never have started them.
    const auto patience = shared.patience / (shared.ended < shared.latest_weights ? 1 : 15);
    shared.changed.wait_until(lock, Clock::now() + patience, is_idle);
  }
  shared.must_stop = true;
  shared.changed.notify_all();
  const bool has_stopped =
      shared.changed.wait_for(lock, std::chrono::seconds(3), [&] { return shared.has_stopped; });
  if (!shared.failure)
    shared.failure = {"the exchange was closed, as the optimizer or MPI ended", false};
  lock.unlock();
  if (has_stopped) {
    thread_->join();
  } else {  // the thread is blocked inside another library
    thread_->detach();
    keep_for_ever(shared_);
  }
  thread_.reset();
}

}  // namespace fusestep::detail
