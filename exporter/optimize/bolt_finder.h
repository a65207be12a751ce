/* bolt_finder.h: finds llvm-bolt and determines its version. */
#pragma once
#include <limits.h>
#include <stdint.h>

struct bm_error;

constexpr unsigned BM_BOLT_VERSION_MIN = 16;
constexpr unsigned BM_BOLT_VERSION_BAT = 19; /* the first whose address translation note we can read */

struct bm_bolt_program {
	char path[PATH_MAX];
	uint64_t version; /* LLVM's major version */
};

/* Sets *program to the command name. If name is NULL, selects llvm-bolt in PATH, or the highest llvm-bolt-N
 * if llvm-bolt is missing or older than both N and BM_BOLT_VERSION_BAT. Runs the program with --version.
 * Returns 0 or -errno (-ENOENT: not found; -ENOTSUP: an unsupported version). */
[[nodiscard]] int bm_bolt_find_program(struct bm_bolt_program *program, const char *name,
				       struct bm_error *err);
