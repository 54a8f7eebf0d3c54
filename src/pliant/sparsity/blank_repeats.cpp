// Blanks each but the first of equal entries in the lists of an index mask. A task is a run of lists.
#include <stdlib.h>
#include <string.h>

#include "queue.hpp"

using i64 = long long;

constexpr int BLANK = -1;

struct Job {
  Queue queue;
  int* entries;
  i64 lists, count, lists_per_task;
  i64 bits;  // the hash table has 2^bits slots, which is more than `count`
};

// Adds an entry to a hash table with linear probing, and returns whether it was new.
static bool insert(int* table, i64 bits, int entry) {
  const i64 last = (1ll << bits) - 1;
  i64 slot = entry * 0x9e3779b97f4a7c15ull >> (64 - bits);
  while (table[slot] != BLANK && table[slot] != entry) slot = (slot + 1) & last;
  const bool is_new = table[slot] == BLANK;
  table[slot] = entry;
  return is_new;
}

static void blank_list(const Job& job, int* list, int* table) {
  memset(table, BLANK, sizeof(int) << job.bits);
  for (int* entry = list; entry < list + job.count; ++entry)
    if (*entry != BLANK && !insert(table, job.bits, *entry)) *entry = BLANK;
}

extern "C" void blank_repeats(Job& job) {
  int* table = static_cast<int*>(malloc(sizeof(int) << job.bits));
  for (i64 task; table && job.queue.draw(task);) {
    const i64 first = task * job.lists_per_task;
    for (i64 n = first; n < first + job.lists_per_task && n < job.lists; ++n)
      blank_list(job, job.entries + n * job.count, table);
  }
  free(table);
}
