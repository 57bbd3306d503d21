#include "base/blocking.h"

#include "base/loop.h"
#include "tests/unit/unit.h"

#include <semaphore.h>

#define LONG_ENOUGH 30

struct counter {
    struct blocking call;
    sem_t may_return;
    atomic_int runs;
};

static sem_t began, released;

static void count(void *context)
{
    struct counter *counter = context;
    sem_post(&began);
    sem_wait(&counter->may_return);
    counter->runs++;
}

static void note_release(void *unused)
{
    (void)unused;
    sem_post(&released);
}

/* Its work blocks after `free_runs` runs. */
static struct counter *new_counter(unsigned free_runs)
{
    struct counter *counter = xcalloc(1, sizeof *counter);
    counter->call = (struct blocking){.work = count, .release = note_release};
    sem_init(&counter->may_return, 0, free_runs);
    sem_init(&began, 0, 0);
    sem_init(&released, 0, 0);
    return counter;
}

TEST(an_abandoned_call_is_released_only_when_its_work_returns)
{
    struct counter *counter = new_counter(0);
    blocking_run(&counter->call);
    sem_wait(&began);
    ck_assert(!blocking_await(&counter->call, 0.01));
    blocking_drop(counter);
    ck_assert_int_eq(sem_trywait(&released), -1);
    sem_post(&counter->may_return);
    sem_wait(&released);
}

TEST(a_request_during_a_run_gets_a_run_of_its_own)
{
    struct counter *counter = new_counter(0);
    blocking_run(&counter->call);
    sem_wait(&began);
    blocking_run(&counter->call);
    blocking_run(&counter->call);
    sem_post(&counter->may_return);
    sem_wait(&began);
    ck_assert(!blocking_wait(&counter->call, 0));
    sem_post(&counter->may_return);
    ck_assert(blocking_wait(&counter->call, LONG_ENOUGH));
    ck_assert_int_eq(counter->runs, 2);
    blocking_drop(counter);
    ck_assert_int_eq(sem_trywait(&released), 0);
}

TEST(a_keeper_runs_again_without_being_asked)
{
    struct counter *counter = new_counter(2);
    counter->call.every = 0.001;
    blocking_run(&counter->call);
    for (int run = 0; run < 3; run++)
        sem_wait(&began);
    ck_assert(blocking_wait(&counter->call, 0));
    blocking_drop(counter);
    sem_post(&counter->may_return);
    sem_wait(&released);
}

TEST(the_end_of_a_call_wakes_the_loop)
{
    struct error err;
    ck_assert(loop_is_open() || loop_open(&err) == 0);
    struct loop_timer limit = {0};
    loop_timer_set(&limit, LONG_ENOUGH);
    struct counter *counter = new_counter(0);
    blocking_run(&counter->call);
    ck_assert(!blocking_wait(&counter->call, 0));
    sem_post(&counter->may_return);
    do
        loop_sleep(INFINITY);
    while (!blocking_wait(&counter->call, 0));
    ck_assert(limit.is_set);
    blocking_drop(counter);
    loop_timer_cancel(&limit);
}

TEST(without_threads_the_caller_runs_the_work)
{
    pthread_attr_t usual, impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, SIZE_MAX / 4);
    ck_assert_int_eq(pthread_setattr_default_np(&impossible), 0);
    struct counter *counter = new_counter(1);
    ck_assert(!blocking_start(&counter->call) && blocking_wait(&counter->call, 0));
    blocking_run(&counter->call);
    blocking_drop(counter);
    ck_assert(sem_trywait(&began) == 0 && sem_trywait(&released) == 0);
    ck_assert(!blocking_read("/no/such/file") && errno == ENOENT);
    pthread_setattr_default_np(&usual);
}

static void *repeat(const char *path, const void *times)
{
    return xformat("%s x %d", path, *(const int *)times);
}

TEST(the_short_form_returns_the_result_or_the_errno_of_its_work)
{
    int times = 3;
    AUTO_FREE char *result = blocking_call(repeat, "a", &times, sizeof times);
    ck_assert_str_eq(result, "a x 3");
    ck_assert(!blocking_read("/no/such/file") && errno == ENOENT);
}
