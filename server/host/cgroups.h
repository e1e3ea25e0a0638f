/* What the process's control groups allow it, in version 1 or 2. Any thread. */
#pragma once

/* Both are INFINITY without a limit. */
typedef struct {
    double cores, bytes;
} td_allowance;

/* The tightest limits from the process's own group up to the root. `root` is "" but for tests. */
td_allowance td_cgroup_allowance(const char *root);
