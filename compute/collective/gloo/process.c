#include "compute/collective/gloo/process.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRAM "tensord-gloo"

/* The process times out first, since it can tell which member is late. */
#define TIMEOUT_MARGIN_MS 500

/* Long enough for a cancelled step to cast its vote, which keeps the group whole. */
#define STOP_GRACE_MS 250

/* About what the process takes besides the shared memory, which is charged apart. */
#define PROCESS_BYTES ((size_t)4 << 20)

/* Most replies come within this. Sleeping for one costs two more wake-ups, on a core that has gone
 * idle meanwhile, and a small step has three replies to wait for. */
#define SPIN_NS 2000000

#define NS_PER_MS 1000000

struct td_gloo_process {
    pid_t pid;
    int socket;
    uint64_t sent, answered; /* counts of packets */
    td_gloo_reply reply;     /* the latest */
    enum { WORKING, LATE, GONE } state;
};

/* The program lies beside the server's. Gives an errno. */
static int spawn(td_gloo_process *gloo, int socket, int shared_file) {
    char path[PATH_MAX + sizeof PROGRAM] = "";
    if (readlink("/proc/self/exe", path, PATH_MAX - 1) < 0)
        return errno;
    memcpy(strrchr(path, '/') + 1, PROGRAM, sizeof PROGRAM);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, TD_COMMANDS_FD);
    posix_spawn_file_actions_adddup2(&actions, shared_file, TD_SHARED_MEMORY_FD);
    posix_spawn_file_actions_addclosefrom_np(&actions, TD_SHARED_MEMORY_FD + 1);

    /* A terminal or a service manager may signal the whole process group. That is meant for the
     * server, which needs this process while it drains, and ends it by SIGKILL. */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGHUP);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    int failure =
        posix_spawn(&gloo->pid, path, &actions, &attributes, (char *[]){path, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static int launch(td_gloo_process *gloo, int shared_file) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    gloo->socket = ends[0];
    int failure = spawn(gloo, ends[1], shared_file);
    close(ends[1]);
    return failure;
}

td_status td_gloo_start(td_job *job, int shared_file, td_gloo_process **gloo) {
    TD_TRY(td_account_charge(job->account, PROCESS_BYTES, &job->error));
    td_gloo_process *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made) {
        td_account_refund(job->account, PROCESS_BYTES);
        return TD_RESOURCE_EXHAUSTED;
    }
    made->socket = -1;
    int failure = launch(made, shared_file);
    if (failure) {
        td_gloo_destroy(made);
        return TD_FAIL(&job->error, TD_UNAVAILABLE, "cannot start " PROGRAM ": %s",
                       strerrordesc_np(failure));
    }
    *gloo = made;
    return TD_OK;
}

void td_gloo_destroy(td_gloo_process *gloo) {
    if (!gloo)
        return;
    if (gloo->pid > 0) {
        kill(gloo->pid, SIGKILL);
        while (waitpid(gloo->pid, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    if (gloo->socket >= 0)
        close(gloo->socket);
    td_account_refund(td_block_account(gloo), PROCESS_BYTES);
    td_free(gloo);
}

/* If it cannot be sent, the wait for its reply finds a process that is gone, or late. */
uint64_t td_gloo_send(td_gloo_process *gloo, const void *packet, size_t size) {
    send(gloo->socket, packet, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    return gloo->sent++;
}

/* Whether there was news: a reply, or the process's end. */
static bool take_reply(td_gloo_process *gloo) {
    td_gloo_reply reply;
    ssize_t size = recv(gloo->socket, &reply, sizeof reply, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN)
        return false;
    if (size == sizeof reply)
        gloo->reply = reply;
    if (size == sizeof reply && reply.status == TD_OK)
        gloo->answered++;
    else
        gloo->state = GONE;
    return true;
}

/* Spins and then parks until there is news, or marks the process late. A stop wakes the job. */
static td_status await_next_reply(td_job *job, td_gloo_process *gloo, int64_t timeout_ms) {
    uint64_t start = td_now();
    uint64_t deadline = start + ((uint64_t)(timeout_ms + TIMEOUT_MARGIN_MS) * NS_PER_MS);
    for (uint64_t now = start; !take_reply(gloo); now = td_now()) {
        if (now >= deadline) {
            gloo->state = LATE;
            break;
        }
        if (job->stop != TD_OK)
            deadline = TD_MIN(deadline, now + ((uint64_t)STOP_GRACE_MS * NS_PER_MS));
        if (td_pool_backlog(job->pool) == 0 && now - start < SPIN_NS)
            sched_yield(); /* The process may need this very core. */
        else
            TD_TRY(td_job_park_until_readable(job, gloo->socket, deadline));
    }
    return TD_OK;
}

td_status td_gloo_await(td_job *job, td_gloo_process *gloo, uint64_t ticket, int64_t timeout_ms,
                        td_gloo_reply *reply) {
    while (gloo->state == WORKING && gloo->answered <= ticket)
        TD_TRY(await_next_reply(job, gloo, timeout_ms));
    *reply = gloo->reply;
    if (gloo->answered > ticket)
        return TD_OK;
    TD_TRY(td_job_poll(job));
    if (reply->status > TD_OK && reply->status < TD_STATUS_COUNT)
        return TD_FAIL(&job->error, (td_status)reply->status, "%.*s", (int)sizeof reply->message,
                       reply->message);
    return TD_FAIL(&job->error, TD_UNAVAILABLE, "%s",
                   gloo->state == LATE
                       ? "the other members did not answer within the group's timeout"
                       : "this member's " PROGRAM " process has ended");
}

bool td_gloo_has_reported(const td_gloo_process *gloo) {
    return gloo->reply.status != TD_OK;
}
