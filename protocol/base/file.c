/* How a file is replaced. The new contents go to a draft, a temporary file ".NAME.partial" in the
 * same folder, which is flushed with fsync and then renamed over the file. The rename is atomic, so
 * a reader sees the old file or the new one. td_folder_flush makes the rename itself durable.
 *
 * A file's draft always has the same name, so killed writers leave at most one for each file. A
 * writer holds an flock on its draft. That makes writers of one file take turns, even in different
 * processes, and it shows that a draft which nobody has locked is abandoned. */
#include "protocol/base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT_SUFFIX ".partial"

typedef struct {
    char text[NAME_MAX + 1];
} draft_name;

static draft_name draft_of(const char *name) {
    draft_name draft;
    (void)snprintf(draft.text, sizeof draft.text, ".%s" DRAFT_SUFFIX, name);
    return draft;
}

static td_status status_of(int number) {
    switch (number) {
    case ENOENT:
        return TD_NOT_FOUND;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case ENOMEM:
    case EMFILE:
    case ENFILE:
        return TD_RESOURCE_EXHAUSTED;
    case EACCES:
    case EPERM:
    case EROFS:
        return TD_PERMISSION_DENIED;
    case ELOOP:
    case EISDIR:
    case ENOTDIR:
        return TD_FAILED_PRECONDITION;
    default:
        return TD_UNAVAILABLE;
    }
}

static td_status fail_with_errno(td_error *error, const char *action, const char *name) {
    int number = errno;
    char buffer[128];
    const char *cause =
        number == ELOOP ? "it is a link" : strerror_r(number, buffer, sizeof buffer);
    return TD_FAIL(error, status_of(number), "cannot %s '%s': %s", action, name, cause);
}

td_status td_file_name_check(const char *name, td_error *error) {
    size_t length = strlen(name);
    if (length == 0 || length > TD_MAX_FILE_NAME)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "a name on disk must have 1 to %d bytes, not %zu", TD_MAX_FILE_NAME, length);
    bool plain = name[0] != '.' && td_is_utf8(name);
    for (const unsigned char *at = (const unsigned char *)name; *at; at++)
        plain &= *at >= ' ' && *at != 0x7f && *at != '/' && *at != '\\';
    if (!plain)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "a name on disk must be UTF-8 without '/', '\\' or control characters, and "
                       "may not start with '.'");
    return TD_OK;
}

static td_status open_child(int parent, const char *name, bool create, int *child,
                            td_error *error) {
    TD_TRY(td_file_name_check(name, error));
    if (create && mkdirat(parent, name, 0700) != 0 && errno != EEXIST)
        return fail_with_errno(error, "create the folder", name);
    *child = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    return *child < 0 ? fail_with_errno(error, "open the folder", name) : TD_OK;
}

td_status td_folder_open(const char *root, const char *const *names, size_t count, bool create,
                         int *folder, td_error *error) {
    if (create && mkdir(root, 0700) != 0 && errno != EEXIST)
        return fail_with_errno(error, "create", "--data-dir");
    int current = open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (current < 0)
        return fail_with_errno(error, "open", "--data-dir");
    for (size_t i = 0; i < count; i++) {
        int parent = current;
        td_status status = open_child(parent, names[i], create, &current, error);
        close(parent);
        TD_TRY(status);
    }
    *folder = current;
    return TD_OK;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

td_status td_folder_list(int folder, td_arena *arena, const char ***names, size_t *count,
                         td_error *error) {
    struct dirent **entries = NULL;
    int found = scandirat(folder, ".", &entries, is_visible, alphasort);
    if (found < 0)
        return fail_with_errno(error, "list the folder", ".");
    const char **list = td_arena_alloc(arena, (size_t)found, sizeof *list, error);
    bool copied = list != NULL;
    for (int i = 0; i < found; i++) {
        const char *name = entries[i]->d_name;
        if (copied) {
            list[i] = td_arena_string(arena, name, strlen(name), error);
            copied = list[i] != NULL;
        }
        free(entries[i]);
    }
    free((void *)entries);
    *names = copied ? list : NULL;
    *count = (size_t)found;
    return copied ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_folder_flush(int folder, int parents, td_error *error) {
    if (fsync(folder) != 0)
        return fail_with_errno(error, "flush the folder", ".");
    if (parents == 0)
        return TD_OK;
    int parent = openat(folder, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (parent < 0)
        return fail_with_errno(error, "open the folder", "..");
    td_status status = td_folder_flush(parent, parents - 1, error);
    close(parent);
    return status;
}

td_status td_file_try_lock(int folder, const char *name, int *file, td_error *error) {
    *file = openat(folder, name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (*file < 0)
        return fail_with_errno(error, "lock", name);
    if (flock(*file, LOCK_EX | LOCK_NB) == 0)
        return TD_OK;
    td_status status = errno == EWOULDBLOCK ? TD_OK : fail_with_errno(error, "lock", name);
    close(*file);
    *file = -1;
    return status;
}

/* Whether an open file still has that name. */
static bool still_has_name(int file, int folder, const char *name) {
    struct stat held, named;
    return fstat(file, &held) == 0 && fstatat(folder, name, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
           named.st_ino == held.st_ino;
}

/* Opens and locks the draft, or gives -1. While this writer waits for the lock, the one that holds
 * it may rename the draft. What is open here is then the finished file, so it starts again. */
static int lock_draft(int folder, const char *draft) {
    for (;;) {
        int file = openat(folder, draft, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (file < 0)
            return -1;
        bool locked = flock(file, LOCK_EX) == 0;
        if (locked && still_has_name(file, folder, draft))
            return file;
        int number = errno;
        close(file);
        errno = number;
        if (!locked && number != EINTR)
            return -1;
    }
}

static bool write_chunks(int file, const td_chunk *chunks, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (size_t done = 0; done < chunks[i].bytes;) {
            ssize_t written =
                write(file, (const char *)chunks[i].data + done, chunks[i].bytes - done);
            if (written < 0 && errno != EINTR)
                return false;
            done += (size_t)TD_MAX(written, 0);
        }
    return true;
}

td_status td_file_write(int folder, const char *name, const td_chunk *chunks, size_t count,
                        td_error *error) {
    draft_name draft = draft_of(name);
    int file = lock_draft(folder, draft.text);
    if (file < 0)
        return fail_with_errno(error, "write", name);
    td_status status = TD_OK;
    if (ftruncate(file, 0) != 0 || !write_chunks(file, chunks, count) || fsync(file) != 0 ||
        renameat(folder, draft.text, folder, name) != 0) {
        status = fail_with_errno(error, "write", name);
        unlinkat(folder, draft.text, 0);
    }
    close(file);
    return status;
}

static td_status open_regular(int folder, const char *name, int *file, size_t *size,
                              td_error *error) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    *file = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (*file < 0)
        return fail_with_errno(error, "read", name);
    struct stat about;
    td_status status = TD_OK;
    if (fstat(*file, &about) != 0)
        status = fail_with_errno(error, "read", name);
    else if (!S_ISREG(about.st_mode))
        status = TD_FAIL(error, TD_FAILED_PRECONDITION, "'%s' is not a regular file", name);
    else
        *size = (size_t)about.st_size;
    if (status != TD_OK)
        close(*file);
    return status;
}

static td_status refuse_truncated(const char *name, td_error *error) {
    return TD_FAIL(error, TD_DATA_LOSS, "'%s' is cut short", name);
}

/* `data` is NULL if it could not be allocated. */
static td_status read_at(int file, const char *name, size_t offset, char *data, size_t bytes,
                         td_error *error) {
    if (!data)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file, data + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return refuse_truncated(name, error);
        if (got < 0 && errno != EINTR)
            return fail_with_errno(error, "read", name);
        done += (size_t)TD_MAX(got, 0);
    }
    return TD_OK;
}

td_status td_file_read(int folder, const char *name, td_account *account, void **block,
                       size_t *bytes, td_error *error) {
    int file = -1;
    TD_TRY(open_regular(folder, name, &file, bytes, error));
    char *data = td_alloc(account, *bytes, error);
    td_status status = read_at(file, name, 0, data, *bytes, error);
    close(file);
    if (status == TD_OK)
        *block = data;
    else
        td_free(data);
    return status;
}

td_status td_file_read_part(int folder, const char *name, size_t offset, size_t bytes,
                            td_arena *arena, td_chunk *part, td_error *error) {
    int file = -1;
    size_t size = 0;
    TD_TRY(open_regular(folder, name, &file, &size, error));
    char *data = NULL;
    td_status status = TD_OK;
    if (offset <= size && bytes <= size - offset) {
        data = td_arena_alloc(arena, bytes, 1, error);
        status = read_at(file, name, offset, data, bytes, error);
    } else {
        status = refuse_truncated(name, error);
    }
    close(file);
    *part = (td_chunk){data, bytes};
    return status;
}

/* A writer that has opened the draft but not yet locked it finds it gone, and makes another. */
static bool remove_if_abandoned(int folder, const char *draft) {
    int file = openat(folder, draft, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return false;
    bool is_removed = flock(file, LOCK_EX | LOCK_NB) == 0 && still_has_name(file, folder, draft) &&
                      unlinkat(folder, draft, 0) == 0;
    close(file);
    return is_removed;
}

td_status td_file_remove(int folder, const char *name, td_error *error) {
    remove_if_abandoned(folder, draft_of(name).text);
    if (unlinkat(folder, name, 0) != 0)
        return fail_with_errno(error, "remove", name);
    return TD_OK;
}

bool td_remove_abandoned_draft(const char *path) {
    const char *name = basename(path), *suffix = strrchr(name, '.');
    bool is_draft = name[0] == '.' && suffix != name && strcmp(suffix, DRAFT_SUFFIX) == 0;
    return is_draft && remove_if_abandoned(AT_FDCWD, path);
}
