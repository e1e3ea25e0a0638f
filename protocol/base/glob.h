/* Globs for dotted names, such as those of a model's weights. Any thread may call this. */
#pragma once

#include <stdbool.h>

/* Limits on what a client sends. The first is in bytes, and holds for names too. So one match takes
 * a millisecond or two at worst, and a job polls between matches. */
enum { TD_LONGEST_GLOB = 1024, TD_MOST_GLOBS = 1024 };

/* Whether the glob matches the whole name, or its end after any dot. `*`, `?` and `[...]` are the
 * shell's, and `*` matches dots too. A name past the limit matches nothing. */
bool td_glob_matches(const char *glob, const char *name);
