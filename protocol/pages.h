/* Large blocks of pages for memory.c, with a bounded cache of freed ones. Any thread. */
#pragma once

#include <stddef.h>

/* At least `*bytes`, which is set to the real size. NULL when the system has no memory. */
void *td_pages_take(size_t *bytes);
void td_pages_give_back(void *pages, size_t bytes);
