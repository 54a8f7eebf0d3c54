// The start of every job that `threads.run` hands to a worker. All the threads draw task numbers from it.
#pragma once

struct Queue {
  long long drawn, tasks;

  bool draw(long long& task) {
    task = __atomic_fetch_add(&drawn, 1, __ATOMIC_RELAXED);
    return task < tasks;
  }
};
