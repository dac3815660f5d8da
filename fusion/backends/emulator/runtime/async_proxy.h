// Checks on bulk accesses: those that TMA and wgmma make to shared memory, through the async proxy. Their data moves at
// once, but each counts as in flight until a wait has seen it complete, and any conflicting access before then traps.
#pragma once
#include "accesses.h"

namespace emulator {

inline int swizzle(int byte, int row_bytes) {
  return row_bytes > LINE_BYTES ? byte : byte ^ (byte >> 3 & (row_bytes - CHUNK_BYTES));
}

// Asynchronous operations in commit groups, which complete in order. As an actor, its time counts the completed groups.
struct Queue {
  Stamp open = {cluster.actors++, 1};

  void commit() { ++open.time; }
  Stamp all_but(int pending) const { return {open.actor, u32(std::max(int(open.time) - 1 - pending, 0))}; }
};

inline void fence_proxy_async() { current->publications.push_back(current->now.time++); }

// Whether the writer has passed a fence_proxy_async since the write, and the reader has synchronised with that.
inline bool is_published(Stamp write, const Thread& reader) {
  const std::vector<u32>& times = cluster.threads[write.actor].publications;
  const auto next = std::lower_bound(times.begin(), times.end(), write.time);
  return next != times.end() && reader.knows({write.actor, *next});
}

// Checks a bulk access against the ordinary loads and stores before it.
inline void check_after_threads(const Line& line, int start, const BulkAccess& access, const Thread& issuer) {
  const Operation& operation = access.operation;
  Stamp published;
  for (int byte = 0; byte < LINE_BYTES; ++byte) {
    if (!(access.chunks >> byte / CHUNK_BYTES & 1)) continue;
    if (line.barriers >> byte / 8 & 1)
      trap("the %s at line %d overlays the barrier at byte %d", operation.name, operation.line, start + byte);
    const auto check = [&](bool holds, Stamp earlier, const char* verb, const char* remedy) {
      if (!holds)
        trap("race on shared byte %d: the %s at line %d %s what %s %s, with no %s between", start + byte, operation.name,
             operation.line, access.writes ? "overwrites" : "reads", name_of(cluster.threads[earlier.actor]).text, verb,
             remedy);
    };
    const auto& [write, read, other_read] = line.bytes[byte];
    check(issuer.knows(write), write, "wrote", "barrier");
    if (access.writes) {
      check(issuer.knows(read), read, "read", "barrier");
      check(issuer.knows(other_read), other_read, "read", "barrier");
    } else if (write.time && (write.actor != published.actor || write.time != published.time)) {
      check(is_published(write, issuer), write, "wrote", "fence_proxy_async and barrier");
      published = write;
    }
  }
}

// Checks a bulk access to the 128-byte line that begins at `start`.
inline void check_bulk(const Block& block, int start, const BulkAccess& access, const Thread& issuer) {
  const Line& line = block.lines[start / LINE_BYTES];
  for (const BulkAccess& earlier : line.bulk)
    if (earlier.chunks & access.chunks && (earlier.writes || access.writes) && !issuer.knows(earlier.operation.end)) {
      Name name;
      snprintf(name.text, sizeof name.text, "the %s at line %d", access.operation.name, access.operation.line);
      report_overlap(earlier.operation, name.text, start);
    }
  if (!line.bytes.empty()) check_after_threads(line, start, access, issuer);
}

inline void record_bulk(Block& block, int start, const BulkAccess& access) {
  Line& line = block.lines[start / LINE_BYTES];
  // A write ends after all that it was checked against, and a read after the earlier ones of its queue.
  for (BulkAccess& earlier : line.bulk)
    if (access.writes || earlier.operation.end.actor == access.operation.end.actor) earlier.chunks &= ~access.chunks;
  const auto is_spent = [](const BulkAccess& earlier) { return earlier.chunks == 0; };
  line.bulk.erase(std::remove_if(line.bulk.begin(), line.bulk.end(), is_spent), line.bulk.end());
  line.bulk.push_back(access);
  if (access.writes)
    for (size_t byte = 0; byte < line.bytes.size(); ++byte)
      if (access.chunks >> byte / CHUNK_BYTES & 1) line.bytes[byte] = {};
}

}  // namespace emulator
