/* Reads the files that an operator types: the configuration and the tokens. Any thread. */
#pragma once

#include "protocol/base/status.h"

/* Calls `take` on each line that is neither blank nor a comment, which starts with '#'. The line
 * has no space at either end, and may be written to. Line ends of any system, a byte order mark and
 * no-break spaces read as plain ones do. A failure's message gets the path and the line number. */
TD_MUST_USE td_status td_text_file_read(const char *path,
                                        td_status (*take)(void *context, char *line, td_error *),
                                        void *context, td_error *error);

/* Cuts spaces and tabs from both ends, in place. */
char *td_trim(char *text);
