/* options.h: the target, sample source, rate and duration of a recording. */
#pragma once
#include "common/error.h"
#include "common/vec.h"

#include <stdatomic.h>
#include <stdint.h>

typedef BM_VEC(uint32_t) bm_pid_vec;

enum bm_target_kind {
	BM_TARGET_NONE,
	BM_TARGET_COMMAND,
	BM_TARGET_PIDS,
	BM_TARGET_CGROUP,
	BM_TARGET_ALL,
};

enum bm_requested_source {
	BM_REQUESTED_AUTO,
	BM_REQUESTED_HARDWARE,
	BM_REQUESTED_WALK,
	BM_REQUESTED_IP,
};

struct bm_collector_options {
	enum bm_target_kind target;
	char *const *command; /* NULL-terminated */
	bm_pid_vec pids;      /* A TID selects its whole process. */
	const char *cgroup;

	enum bm_requested_source source;
	bool has_call_stacks;
	double overhead;	 /* the budget, as a fraction of the target's CPU time; or 0 */
	unsigned frequency;	 /* samples per second of a busy CPU, if overhead is 0 */
	uint64_t duration;	 /* in nanoseconds; 0: no limit */
	const atomic_bool *stop; /* Any thread or signal handler may set it. */
	const struct bm_logger *logger;
};
