/* Text for a terminal. What comes from a model or a server stays text: it moves no cursor. */
#pragma once

#include "client/c/tensord.h"

#include <stdio.h>

/* Control characters are escaped. Each of these returns how many characters it printed. */
int td_print_text(FILE *to, const char *text);

/* On one line: `[2, 3]`, `axis=1 mode=edge`, or a tensor's type and its first elements. NULL is
 * printed as nothing. */
int td_print_value(FILE *to, const tensord_value *value);

/* Fills a column of `width` in which `used` characters have been printed, and leaves a gap. */
void td_print_gap(FILE *to, int used, int width);

/* Such as "1.5 MiB". */
int td_print_bytes(FILE *to, double bytes);
