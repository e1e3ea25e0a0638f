#include "compute/collective/helper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRAM "tensord-gloo"

/* The process times out first, since it can tell which member is late. */
#define TIMEOUT_MARGIN_MS 500

/* Long enough for a cancelled step to cast its vote, which keeps the group whole. */
#define STOP_GRACE_MS 250

/* About what the process takes besides the window, which is charged apart. */
#define PROCESS_BYTES ((size_t)4 << 20)

struct td_helper {
    pid_t process;
    int socket, timer;
    pthread_t watcher;
    bool is_watched;
    uint64_t sent;

    pthread_mutex_t lock; /* guards the rest */
    td_job *waiting;
    enum { WORKING, LATE, GONE } state;
    uint64_t answered;
    td_answer answer;
};

/* Turns what the process says, or its silence, into a wake-up. */
static void *watch(void *argument) {
    td_helper *helper = argument;
    struct pollfd events[] = {{helper->socket, POLLIN}, {helper->timer, POLLIN}};
    for (bool works = true; works;) {
        if (poll(events, TD_COUNT_OF(events), -1) <= 0)
            continue;
        td_answer answer;
        bool heard =
            events[0].revents && recv(helper->socket, &answer, sizeof answer, 0) == sizeof answer;
        works = heard && answer.status == TD_OK;
        pthread_mutex_lock(&helper->lock);
        if (heard)
            helper->answer = answer;
        helper->answered += works;
        helper->state = works ? WORKING : events[0].revents ? GONE : LATE;
        if (helper->waiting)
            td_job_wake(helper->waiting);
        pthread_mutex_unlock(&helper->lock);
    }
    return NULL;
}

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
    int failure =
        posix_spawn(&helper->process, path, &actions, NULL, (char *[]){path, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static int launch(td_helper *helper, int window) {
    int ends[2];
    if (helper->timer < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    helper->socket = ends[0];
    int failure = spawn(helper, ends[1], window);
    close(ends[1]);
    if (!failure)
        failure = pthread_create(&helper->watcher, NULL, watch, helper);
    helper->is_watched = !failure;
    return failure;
}

td_status td_helper_start(td_job *job, int window, td_helper **helper) {
    TD_TRY(td_account_charge(job->account, PROCESS_BYTES, &job->error));
    td_helper *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made) {
        td_account_refund(job->account, PROCESS_BYTES);
        return TD_RESOURCE_EXHAUSTED;
    }
    pthread_mutex_init(&made->lock, NULL);
    made->socket = -1;
    made->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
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
    if (helper->is_watched)
        pthread_join(helper->watcher, NULL);
    if (helper->socket >= 0)
        close(helper->socket);
    if (helper->timer >= 0)
        close(helper->timer);
    pthread_mutex_destroy(&helper->lock);
    td_account_refund(td_block_account(helper), PROCESS_BYTES);
    td_free(helper);
}

/* If it cannot be sent, the watcher sees a process that is gone, or late. */
uint64_t td_helper_send(td_helper *helper, const void *packet, size_t size) {
    send(helper->socket, packet, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    return helper->sent++;
}

/* 0 turns it off. */
static void set_timer(const td_helper *helper, int64_t milliseconds) {
    struct itimerspec once = {.it_value = {milliseconds / 1000, milliseconds % 1000 * 1000000}};
    timerfd_settime(helper->timer, 0, &once, NULL);
}

/* The lock is held before and after, though not in between. */
static void await_next_answer(td_job *job, td_helper *helper, int64_t timeout_ms) {
    uint64_t answered = helper->answered;
    helper->waiting = job;
    set_timer(helper, timeout_ms + TIMEOUT_MARGIN_MS);
    for (bool hurried = false; helper->state == WORKING && helper->answered == answered;) {
        pthread_mutex_unlock(&helper->lock);
        if (job->stop != TD_OK && !hurried) {
            set_timer(helper, STOP_GRACE_MS);
            hurried = true;
        }
        td_job_park(job);
        pthread_mutex_lock(&helper->lock);
    }
    set_timer(helper, 0);
    helper->waiting = NULL;
}

td_status td_helper_await(td_job *job, td_helper *helper, uint64_t ticket, int64_t timeout_ms,
                          td_answer *answer) {
    pthread_mutex_lock(&helper->lock);
    while (helper->state == WORKING && helper->answered <= ticket)
        await_next_answer(job, helper, timeout_ms);
    bool is_answered = helper->answered > ticket, is_late = helper->state == LATE;
    *answer = helper->answer;
    pthread_mutex_unlock(&helper->lock);

    if (is_answered)
        return TD_OK;
    TD_TRY(td_job_poll(job));
    if (answer->status > TD_OK && answer->status < TD_STATUS_COUNT)
        return TD_FAIL(&job->error, (td_status)answer->status, "%.*s", (int)sizeof answer->message,
                       answer->message);
    return TD_FAIL(&job->error, TD_UNAVAILABLE, "%s",
                   is_late ? "the other members did not answer within the group's timeout"
                           : "this member's " PROGRAM " process has ended");
}

bool td_helper_has_reported(td_helper *helper) {
    pthread_mutex_lock(&helper->lock);
    bool has_reported = helper->answer.status != TD_OK;
    pthread_mutex_unlock(&helper->lock);
    return has_reported;
}
