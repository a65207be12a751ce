#include "tests/oracle/tracee.h"

#include "collector/ptrace/sigchld_wait.h"
#include "collector/ptrace/syscall_restart.h"
#include "common/error.h"
#include "common/util.h"

#include <fcntl.h>
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

int tracee_start(struct tracee *tracee, char *const *argv, struct bm_error *err)
{
	const long options = PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;
	int output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);

	dup2(STDERR_FILENO, STDOUT_FILENO);

	int rc = bm_child_start_suspended(&tracee->child, argv, err);

	dup2(output, STDOUT_FILENO);
	close(output);
	if (!rc && ptrace(PTRACE_SEIZE, tracee->child.pid, 0, options))
		rc = bm_fail_errno(err, "PTRACE_SEIZE of process %d", tracee->child.pid);
	return rc ?: bm_child_resume(&tracee->child, err);
}

static void remove_thread(struct tracee *tracee, pid_t tid)
{
	for (size_t i = tracee->threads.count; i--;)
		if (tracee->threads.items[i].tid == tid)
			tracee->threads.items[i] = tracee->threads.items[--tracee->threads.count];
}

static struct tracee_thread *get_or_add_thread(struct tracee *tracee, pid_t tid)
{
	bm_vec_each(thread, &tracee->threads)
		if (thread->tid == tid)
			return thread;
	if (!bm_vec_push(&tracee->threads, (struct tracee_thread){ .tid = tid }))
		abort();
	return &tracee->threads.items[tracee->threads.count - 1];
}

/* Records one pending stop or exit, without resuming the thread. Returns false if there was none. */
static bool poll_wait_status(struct tracee *tracee)
{
	int status;
	pid_t tid = waitpid(-1, &status, __WALL | WNOHANG);

	if (tid < 0 || (tid == tracee->child.pid && !WIFSTOPPED(status)))
		tracee->child.has_exited = true;
	if (tid <= 0)
		return false;
	if (!WIFSTOPPED(status)) {
		remove_thread(tracee, tid);
		return true;
	}
	if (status >> 16 == PTRACE_EVENT_EXEC)
		tracee->threads.count = 0;
	*get_or_add_thread(tracee, tid) =
		(struct tracee_thread){ tid, true, status >> 16 ? 0 : WSTOPSIG(status) };
	return true;
}

static void resume_all_threads(struct tracee *tracee)
{
	struct user_regs_struct regs;

	bm_vec_each(thread, &tracee->threads) {
		if (thread->is_stopped && !ptrace(PTRACE_GETREGS, thread->tid, 0, &regs)) {
			bm_stop_restart_call(thread->tid, &regs);
			ptrace(PTRACE_CONT, thread->tid, 0, (long)thread->signal);
		}
		thread->is_stopped = false;
	}
}

static bool are_all_threads_stopped(const struct tracee *tracee)
{
	bm_vec_each(thread, &tracee->threads)
		if (!thread->is_stopped)
			return false;
	return true;
}

/* Stops every thread. Returns false after a timeout of 1 s, as when the thread-group leader has exited. */
static bool stop_all_threads(struct tracee *tracee)
{
	uint64_t deadline = bm_read_clock(CLOCK_MONOTONIC) + BM_SECOND;

	bm_vec_each(thread, &tracee->threads)
		ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
	while (!are_all_threads_stopped(tracee) && !tracee->child.has_exited &&
	       bm_read_clock(CLOCK_MONOTONIC) < deadline)
		if (!poll_wait_status(tracee))
			bm_sigchld_wait(BM_SECOND / 100);
	return are_all_threads_stopped(tracee);
}

struct tracee_thread *tracee_run_for(struct tracee *tracee, uint64_t nanoseconds,
				     struct user_regs_struct *regs)
{
	resume_all_threads(tracee);
	for (uint64_t now = bm_read_clock(CLOCK_MONOTONIC), deadline = now + nanoseconds;
	     now < deadline && !tracee->child.has_exited; now = bm_read_clock(CLOCK_MONOTONIC)) {
		if (poll_wait_status(tracee))
			resume_all_threads(tracee);
		else
			bm_sigchld_wait(deadline - now);
	}
	if (!stop_all_threads(tracee))
		return nullptr;

	size_t count = tracee->threads.count, first = (uint32_t)bm_hash_u64(nanoseconds);

	for (size_t i = 0; i < count; i++) {
		struct tracee_thread *thread = &tracee->threads.items[(first + i) % count];

		if (!thread->signal && !ptrace(PTRACE_GETREGS, thread->tid, 0, regs) &&
		    bm_stop_is_in_user_code(thread->tid, regs))
			return thread;
	}
	return nullptr;
}

bool tracee_step(struct tracee *tracee, struct tracee_thread *thread, uint64_t *ip)
{
	int status;

	/* A PTRACE_INTERRUPT from stop_all_threads() may be pending, and is reported before the step. */
	do {
		if (ptrace(PTRACE_SINGLESTEP, thread->tid, 0, (long)thread->signal) ||
		    waitpid(thread->tid, &status, __WALL) < 0)
			return false;
		thread->signal = 0;
	} while (WIFSTOPPED(status) && status >> 16);
	if (!WIFSTOPPED(status)) {
		tracee->child.has_exited = true;
		return false;
	}
	if (WSTOPSIG(status) != SIGTRAP) {
		thread->signal = WSTOPSIG(status);
		return false;
	}
	*ip = (uint64_t)ptrace(PTRACE_PEEKUSER, thread->tid, offsetof(struct user, regs.rip), 0);
	return true;
}

void tracee_close(struct tracee *tracee)
{
	if (tracee->child.pid && !tracee->child.has_exited) {
		kill(tracee->child.pid, SIGKILL);
		while (waitpid(-1, nullptr, __WALL) > 0)
			;
	}
	bm_child_close(&tracee->child);
	bm_vec_free(&tracee->threads);
}
