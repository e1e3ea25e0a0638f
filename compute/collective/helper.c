#include "compute/collective/helper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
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

/* About what the process takes besides the window, which is charged apart. */
#define PROCESS_BYTES ((size_t)4 << 20)

/* Most answers come within this. Sleeping for one costs two more wake-ups, on a core that has gone
 * idle meanwhile, and a small step has three answers to wait for. */
#define EAGER_NS 2000000

/* How often a thread that waits looks whether its job was stopped. */
#define LOOK_MS 50

#define NS_PER_MS 1000000

struct td_helper {
    pid_t process;
    int socket;
    uint64_t sent, answered;
    td_answer answer; /* the latest */
    enum { WORKING, LATE, GONE } state;
};

/* The program lies beside the server's. Gives an errno. */
static int spawn(td_helper *helper, int socket, int window) {
    char path[PATH_MAX + sizeof PROGRAM] = "";
    if (readlink("/proc/self/exe", path, PATH_MAX - 1) < 0)
        return errno;
    memcpy(strrchr(path, '/') + 1, PROGRAM, sizeof PROGRAM);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, TD_ORDERS_FD);
    posix_spawn_file_actions_adddup2(&actions, window, TD_WINDOW_FD);
    posix_spawn_file_actions_addclosefrom_np(&actions, TD_WINDOW_FD + 1);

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
        posix_spawn(&helper->process, path, &actions, &attributes, (char *[]){path, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static int launch(td_helper *helper, int window) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    helper->socket = ends[0];
    int failure = spawn(helper, ends[1], window);
    close(ends[1]);
    return failure;
}

td_status td_helper_start(td_job *job, int window, td_helper **helper) {
    TD_TRY(td_account_charge(job->account, PROCESS_BYTES, &job->error));
    td_helper *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made) {
        td_account_refund(job->account, PROCESS_BYTES);
        return TD_RESOURCE_EXHAUSTED;
    }
    made->socket = -1;
    int failure = launch(made, window);
    if (failure) {
        td_helper_destroy(made);
        return TD_FAIL(&job->error, TD_UNAVAILABLE, "cannot start " PROGRAM ": %s",
                       strerrordesc_np(failure));
    }
    *helper = made;
    return TD_OK;
}

void td_helper_destroy(td_helper *helper) {
    if (!helper)
        return;
    if (helper->process > 0) {
        kill(helper->process, SIGKILL);
        while (waitpid(helper->process, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    if (helper->socket >= 0)
        close(helper->socket);
    td_account_refund(td_block_account(helper), PROCESS_BYTES);
    td_free(helper);
}

/* If it cannot be sent, the wait for its answer finds a process that is gone, or late. */
uint64_t td_helper_send(td_helper *helper, const void *packet, size_t size) {
    send(helper->socket, packet, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    return helper->sent++;
}

/* Whether there was news: an answer, or the process's end. */
static bool take_answer(td_helper *helper) {
    td_answer answer;
    ssize_t size = recv(helper->socket, &answer, sizeof answer, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN)
        return false;
    if (size == sizeof answer)
        helper->answer = answer;
    if (size == sizeof answer && answer.status == TD_OK)
        helper->answered++;
    else
        helper->state = GONE;
    return true;
}

typedef struct {
    const td_job *job;
    int socket;
    uint64_t deadline;
} vigil;

static td_status sleep_until_readable(void *context) {
    vigil *v = context;
    for (uint64_t now = td_now(); now < v->deadline; now = td_now()) {
        if (v->job->stop != TD_OK)
            v->deadline = TD_MIN(v->deadline, now + ((uint64_t)STOP_GRACE_MS * NS_PER_MS));
        if (poll(&(struct pollfd){v->socket, POLLIN}, 1, LOOK_MS) > 0)
            break;
    }
    return TD_OK;
}

static td_status await_next_answer(td_job *job, td_helper *helper, int64_t timeout_ms) {
    uint64_t start = td_now();
    while (!take_answer(helper)) {
        if (td_pool_backlog(job->pool) == 0 && td_now() - start < EAGER_NS) {
            sched_yield(); /* The process may need this very core. */
            continue;
        }
        vigil v = {job, helper->socket,
                   start + ((uint64_t)(timeout_ms + TIMEOUT_MARGIN_MS) * NS_PER_MS)};
        TD_TRY(td_job_block(job, sleep_until_readable, &v));
        if (!take_answer(helper))
            helper->state = LATE;
        break;
    }
    return TD_OK;
}

td_status td_helper_await(td_job *job, td_helper *helper, uint64_t ticket, int64_t timeout_ms,
                          td_answer *answer) {
    while (helper->state == WORKING && helper->answered <= ticket)
        TD_TRY(await_next_answer(job, helper, timeout_ms));
    *answer = helper->answer;
    if (helper->answered > ticket)
        return TD_OK;
    TD_TRY(td_job_poll(job));
    if (answer->status > TD_OK && answer->status < TD_STATUS_COUNT)
        return TD_FAIL(&job->error, (td_status)answer->status, "%.*s", (int)sizeof answer->message,
                       answer->message);
    return TD_FAIL(&job->error, TD_UNAVAILABLE, "%s",
                   helper->state == LATE
                       ? "the other members did not answer within the group's timeout"
                       : "this member's " PROGRAM " process has ended");
}

bool td_helper_has_reported(const td_helper *helper) {
    return helper->answer.status != TD_OK;
}
