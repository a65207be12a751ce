/* bolt_log.h: parses the messages of llvm-bolt, line by line and in constant memory. */
#pragma once
#include "exporter/optimize/subprocess.h"

#include <stdint.h>

constexpr int BM_BOLT_LOG_EDGE_LINES = 5;

/* A zeroed log is empty. A number that BOLT did not print is 0. */
struct bm_bolt_log {
	uint64_t version; /* LLVM's major version, from --version */
	uint64_t function_count, profiled_count;
	uint64_t stale_count;			   /* profiled functions whose profile BOLT discarded */
	uint64_t reordered_count;		   /* functions with a new block order */
	uint64_t sample_count, stale_sample_count; /* printed only if stale_count is not 0 */
	uint64_t diagnostic_count;		   /* lines other than BOLT-INFO */
	/* The first diagnostics, then a ring buffer of the last ones. */
	char diagnostics[2 * BM_BOLT_LOG_EDGE_LINES][BM_SUBPROCESS_LINE_SIZE];
	const struct bm_logger *echo_logger; /* receives every line; may be NULL */
};

/* Parses line into context, a struct bm_bolt_log. This is the emit function of a struct bm_logger. */
void bm_bolt_log_add_line(void *context, const char *line);
/* Appends the first and the last diagnostics of log to err. */
void bm_bolt_log_append_diagnostics(const struct bm_bolt_log *log, struct bm_error *err);
