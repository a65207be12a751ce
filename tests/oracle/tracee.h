/* tracee.h: runs a command under ptrace, and stops all its threads so that one can be single-stepped.
 * Its child processes are not traced. It is killed when this process exits. */
#pragma once
#include "collector/process/child_process.h"
#include "common/vec.h"

#include <stdint.h>
#include <sys/user.h>

struct bm_error;

struct tracee {
	struct bm_child child;
	uint64_t vdso_start, vdso_size; /* set by the caller */
	BM_VEC(struct tracee_thread {
		pid_t tid;
		bool is_stopped;
		int signal; /* to deliver on resumption */
	})
	threads;
};

/* Starts argv in a zeroed tracee, with its stdout redirected to stderr. Returns 0 or -errno. The caller must
 * then block SIGCHLD, and must call tracee_close() even if this fails. */
int tracee_start(struct tracee *tracee, char *const *argv, struct bm_error *err);
/* Resumes tracee for nanoseconds, and then stops every thread. Returns a thread that was running user code,
 * with its registers in *regs, or NULL. */
struct tracee_thread *tracee_run_for(struct tracee *tracee, uint64_t nanoseconds,
				     struct user_regs_struct *regs);
/* Single-steps thread, or enters the handler of thread->signal if that is set, and sets *ip to its next
 * address. Returns false if it got a signal or exited. */
bool tracee_step(struct tracee *tracee, struct tracee_thread *thread, uint64_t *ip);
/* Kills the command, and frees the resources of tracee. */
void tracee_close(struct tracee *tracee);
