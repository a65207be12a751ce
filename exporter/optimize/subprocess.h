/* subprocess.h: runs a program to completion and reads its output by line. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>

struct bm_error;
struct bm_logger;

constexpr int BM_SUBPROCESS_FIRST_FD = 3;
constexpr int BM_SUBPROCESS_FDS_MAX = 3;
constexpr int BM_SUBPROCESS_LINE_SIZE = 300; /* Longer lines are truncated. */

struct bm_subprocess {
	const char *const *argv; /* NULL-terminated; argv[0] is searched for in PATH if it has no slash */
	/* The program inherits fds[i] as descriptor BM_SUBPROCESS_FIRST_FD + i. */
	int fds[BM_SUBPROCESS_FDS_MAX];
	size_t fd_count;
	const struct bm_logger *output_logger; /* receives each line of standard output and standard error */
	const atomic_bool *stop_requested;     /* may be NULL */
};

/* Runs process in a new process group, and kills that group before returning. The program is also killed if
 * the calling thread dies. Returns 0 if it exits with status 0; -EINTR once *stop_requested is set; -ECHILD
 * after another status or a signal; another -errno if it cannot be started. */
[[nodiscard]] int bm_subprocess_run(const struct bm_subprocess *process, struct bm_error *err);
