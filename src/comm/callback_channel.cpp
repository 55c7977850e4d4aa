// SPDX-License-Identifier: Apache-2.0
#include "comm/callback_channel.hpp"

#include "formats/hash.hpp"
#include "plan/topology.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace fusestep::detail {
namespace {

enum : std::uint8_t { channel_tag, duplicate_tag, link_tag };

void transmit(const Messenger& messenger, int tag, std::span<const LinkMessage> sends,
              std::span<const LinkMessage> receives) try {
  if (sends.empty() && receives.empty()) return;
  messenger.transmit(messenger.first_tag + tag, sends, receives);
} catch (const std::exception& error) {
  throw CommunicationError(std::string("the process group failed: ") + error.what());
}

class CallbackLink final : public Link {
 public:
  explicit CallbackLink(Messenger messenger) : messenger_(std::move(messenger)) {}

  void start(int /*slot*/, const Device& /*device*/, std::span<const LinkMessage> sends,
             std::span<const LinkMessage> receives) override {
    transmit(messenger_, link_tag, sends, receives);
  }

 private:
  Messenger messenger_;
};

class CallbackChannel final : public Channel {
 public:
  CallbackChannel(Messenger messenger, int tag)
      : Channel(messenger.rank, messenger.ranks), messenger_(std::move(messenger)), tag_(tag) {}

  [[nodiscard]] bool has_ranks_of(const Channel& other) const override {
    const auto* alike = dynamic_cast<const CallbackChannel*>(&other);
    return alike != nullptr && alike->messenger_.identity == messenger_.identity;
  }

  [[nodiscard]] std::unique_ptr<const Channel> duplicate() const override {
    return std::make_unique<CallbackChannel>(messenger_, duplicate_tag);
  }

  [[nodiscard]] std::unique_ptr<Link> open_link() const override {
    return std::make_unique<CallbackLink>(messenger_);
  }

  [[nodiscard]] std::unique_ptr<Link> open_own_collectives(const Device& device) const override {
    return messenger_.open_collectives(device);
  }

  [[nodiscard]] std::vector<int> nodes() const override {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    std::map<std::uint64_t, int> numbers;
    std::vector<int> nodes;
    for (const std::uint64_t hash : gather(hash_text(host.data()))) {
      nodes.push_back(numbers.try_emplace(hash, std::ssize(numbers)).first->second);
    }
    return nodes;
  }

  void minimum(std::span<std::int64_t> values) const override {
    all_reduce(values, [](auto& least, auto value) { least = std::min(least, value); });
  }
  void merge_bits(std::span<std::uint8_t> bytes) const override {
    all_reduce(bytes, [](auto& merged, auto byte) { merged |= byte; });
  }
  void sum(std::span<std::uint64_t> values) const override {
    all_reduce(values, [](auto& total, auto value) { total += value; });
  }
  void add(std::span<SumPair> sums) const override {
    all_reduce(sums, [](auto& total, const auto& value) { total += value; });
  }

  [[nodiscard]] std::string text_of(int root, std::string text) const override {
    if (rank() != root) text.clear();
    std::uint64_t length = text.size();
    sum({&length, 1});
    text.resize(length);
    merge_bits({reinterpret_cast<std::uint8_t*>(text.data()), text.size()});
    return text;
  }

  void send_and_receive(const LinkMessage& sent, const LinkMessage& received,
                        Waiting /*waiting*/) const override {
    transmit(messenger_, tag_, {&sent, sent.bytes > 0 ? 1U : 0U},
             {&received, received.bytes > 0 ? 1U : 0U});
  }

  [[nodiscard]] std::vector<std::int64_t> all_to_all(
      std::vector<std::int64_t> numbers) const override {
    std::vector<std::int64_t> received = numbers;
    std::vector<LinkMessage> sends;
    std::vector<LinkMessage> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      sends.push_back({peer, &numbers[peer], sizeof(std::int64_t)});
      receives.push_back({peer, &received[peer], sizeof(std::int64_t)});
    }
    transmit(messenger_, tag_, sends, receives);
    return received;
  }

  [[nodiscard]] std::string name() const override {
    return "rank " + std::to_string(rank()) + ": ";
  }

 private:
  void gather_in_place(void* all, int bytes_of_each) const override {
    const auto each = static_cast<std::size_t>(bytes_of_each);
    const std::span bytes(static_cast<std::uint8_t*>(all), each * size());
    std::ranges::fill(bytes.first(each * rank()), 0);
    std::ranges::fill(bytes.subspan(each * (rank() + 1)), 0);
    merge_bits(bytes);
  }

  /// Combines the values up a tree to rank 0, then sends the result back down the tree.
  template <class T, class Combine>
  void all_reduce(std::span<T> all, const Combine& combine) const {
    const Range children = Range{.begin = 1, .end = size()}.slice(rank(), widest_split);
    constexpr std::size_t most = (std::size_t{1} << 20U) / sizeof(T);
    for (std::size_t first = 0; first < all.size(); first += most) {
      const std::span<T> values = all.subspan(first, std::min(most, all.size() - first));
      const auto bytes = static_cast<std::int64_t>(values.size_bytes());
      std::vector<T> received(values.size() * children.size());
      std::vector<LinkMessage> below;
      below.reserve(static_cast<std::size_t>(children.size()));
      for (std::int64_t k = 0; k < children.size(); ++k) {
        below.push_back(
            {static_cast<int>(children.begin + k), &received[k * values.size()], bytes});
      }
      transmit(messenger_, tag_, {}, below);
      for (std::size_t i = 0; i < received.size(); ++i) {
        combine(values[i % values.size()], received[i]);
      }
      if (!is_root()) {
        const std::array above{LinkMessage{(rank() - 1) / widest_split, values.data(), bytes}};
        transmit(messenger_, tag_, above, {});
        transmit(messenger_, tag_, {}, above);
      }
      for (LinkMessage& message : below) message.data = values.data();
      transmit(messenger_, tag_, below, {});
    }
  }

  Messenger messenger_;
  int tag_;
};

}  // namespace

std::unique_ptr<const Channel> make_callback_channel(Messenger messenger) {
  return std::make_unique<CallbackChannel>(std::move(messenger), channel_tag);
}

}  // namespace fusestep::detail
