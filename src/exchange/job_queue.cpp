// SPDX-License-Identifier: Apache-2.0
#include "exchange/job_queue.hpp"

#include "backend/runtime.hpp"
#include "comm/link.hpp"

#include <unistd.h>

#include <algorithm>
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

/// Only the thread that drives the queue uses the pipeline, `started` and `enqueued`.
struct JobQueue::Shared {
  std::shared_ptr<Pipeline> pipeline;
  std::optional<Device> beside;
  bool has_thread;
  std::string name;
  std::chrono::milliseconds patience;
  Ticket started = 0;
  /// Jobs whose work is all on the stream, each with the end of that work.
  std::deque<std::pair<Ticket, Mark>> enqueued{};

  std::atomic<bool> is_awaited = false;
  std::atomic<bool> must_stop = false;
  std::atomic<Clock::time_point> latest_move{};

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
    if (!has_thread) return;
    if (is_awaited) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  std::optional<Job> next_job() {
    std::unique_lock lock(mutex);
    if (waiting.empty()) return {};
    Job& job = waiting.front();  // only this thread removes it, and a deque does not move it
    // This thread may be held at a barrier before a reduction, and could not report weights then.
    const bool may_block = has_thread && pipeline->link().follows_stream();
    if (may_block && job.kind == Job::Kind::reduce && ended < latest_weights) return {};
    lock.unlock();
    if (has_thread && !job.after.is_passed()) return {};
    lock.lock();
    std::optional<Job> taken = std::move(job);
    waiting.pop_front();
    return taken;
  }

  bool start_next(const Device& device) {
    const std::optional<Job> job = pipeline->has_room() ? next_job() : std::nullopt;
    if (!job) return false;
    if (!has_thread) device.follow(job->after);
    pipeline->start(device, *job, [this] { pause(); });
    ++started;
    return true;
  }

  /// Starts or advances a job, and returns whether it could.
  bool move_jobs(const Device& device) {
    const bool follows_stream = pipeline->link().follows_stream();
    bool has_moved = false;
    if (follows_stream) {
      // The next bucket is packed before the stream is made to wait for this one.
      has_moved = start_next(device) || pipeline->advance(device);
    } else {
      has_moved = pipeline->advance(device);
      has_moved = start_next(device) || has_moved;
    }
    const Ticket done = started - pipeline->open_jobs();
    if (done > (enqueued.empty() ? ended : enqueued.back().first)) {
      // A failed collective never ends, so nobody may wait for the stream before it is known to.
      enqueued.emplace_back(done, beside || follows_stream ? device.mark_work() : Mark{});
    }
    return has_moved;
  }

  /// Returns whether a job has ended.
  bool note_ends() {
    if (enqueued.empty() || !enqueued.front().second.is_passed()) return false;
    if (pipeline->link().follows_stream()) pipeline->link().check();  // it may have been cut short
    const std::scoped_lock lock(mutex);
    succeeded = ended = enqueued.front().first;
    enqueued.pop_front();
    changed.notify_all();
    return true;
  }

  void advance(const Device& device) {
    const bool has_moved = move_jobs(device);
    // On SYCL the question of an end waits, so a stream is first given all that there is to do.
    const bool asks = !has_moved || !pipeline->link().follows_stream();
    if ((asks && note_ends()) || has_moved) {
      latest_move = Clock::now();
    } else {
      pipeline->link().check();
      pause();
    }
  }

  void give_up(const Failure& cause) {
    pipeline->give_up(cause.is_own ? cause.text : "");
    keep_for_ever(pipeline);
    const std::scoped_lock lock(mutex);
    if (!failure) failure = cause;
    waiting.clear();
    enqueued.clear();
    ended = submitted;
    changed.notify_all();
  }

  /// Returns whether all is well.
  bool take_turn(const Device& device) {
    return guarded([&] { advance(device); });
  }

  template <class Work>
  bool guarded(const Work& work) {
    try {
      work();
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

JobQueue::JobQueue(std::unique_ptr<Pipeline> pipeline, std::optional<Device> beside,
                   std::string name, std::int64_t patience_ms)
    : shared_(std::make_shared<Shared>()), process_(getpid()) {
  shared_->has_thread = beside && !pipeline->link().is_callers();
  shared_->pipeline = std::move(pipeline);
  shared_->beside = std::move(beside);
  shared_->name = std::move(name);
  shared_->patience = std::chrono::milliseconds(patience_ms);
  if (const std::optional<Device>& device = shared_->beside; device && shared_->has_thread) {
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

void JobQueue::flush() {
  Shared& shared = *shared_;
  const std::optional<Device>& device = shared.beside;
  if (!device || shared.has_thread || shared.failure) return;
  shared.guarded([&] {
    while (shared.move_jobs(*device)) {
    }
  });
}

bool JobQueue::wait(const Device& device, Ticket ticket) {
  Shared& shared = *shared_;
  if (!shared.has_thread) {
    while (shared.ended < ticket) shared.take_turn(shared.beside ? *shared.beside : device);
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
    if (!shared_->has_thread) shared_->ended = shared_->submitted;
  }
  close();
  shared_->pipeline->give_up("");
  keep_for_ever(shared_->pipeline);  // another rank's messages may still come
}

void JobQueue::close() {
  Shared& shared = *shared_;
  if (getpid() != process_) {  // a fork has neither the thread nor the links
    keep_for_ever(std::move(thread_));
    return keep_for_ever(shared_);
  }
  // The caller may free the weights next, so the stream must have done with them.
  if (shared.beside && !shared.has_thread) wait(*shared.beside, shared.latest_weights);
  if (!thread_) return;
  std::unique_lock lock(shared.mutex);
  shared.is_awaited = true;
  const auto has_weights = [&] { return shared.ended >= shared.latest_weights; };
  const Clock::time_point began = Clock::now();
  const auto deadline = [&] {
    return std::max(began, shared.latest_move.load()) + shared.patience;
  };
  while (!has_weights() && Clock::now() < deadline()) shared.changed.wait_until(lock, deadline());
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
