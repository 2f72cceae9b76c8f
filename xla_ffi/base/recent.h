// A bounded cache that drops the entry used longest ago. It is not thread-safe.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace jaxint8 {

template <typename Key, typename Value, size_t kCapacity>
class Recent {
 public:
  // Returns the cached value for `key`, or else make()'s. The reference lasts until the next call.
  template <typename Make>
  Value& Find(const Key& key, const Make& make) {
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return entries_.front().second;
    }
    entries_.emplace_front(key, make());
    index_.emplace(key, entries_.begin());
    if (entries_.size() > kCapacity) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

  size_t size() const { return entries_.size(); }

 private:
  using Entries = std::list<std::pair<Key, Value>>;
  Entries entries_;
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace jaxint8
