#include "exporter/optimize/bolt_log.h"

#include "common/error.h"
#include "common/util.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* If line contains marker, sets *value to the decimal number that follows the first prefix in line. */
static void parse_number(const char *line, const char *marker, const char *prefix, uint64_t *value)
{
	const char *match = strstr(line, marker) ? strstr(line, prefix) : nullptr;

	if (match && isdigit((unsigned char)match[strlen(prefix)]))
		*value = strtoull(match + strlen(prefix), nullptr, 10);
}

static size_t get_diagnostic_slot(uint64_t index)
{
	return index < BM_BOLT_LOG_EDGE_LINES ? index
					      : BM_BOLT_LOG_EDGE_LINES + index % BM_BOLT_LOG_EDGE_LINES;
}

void bm_bolt_log_add_line(void *context, const char *line)
{
	struct bm_bolt_log *log = context;

	bm_warn(log->echo_logger, "%s", line);
	parse_number(line, "LLVM", "LLVM version ", &log->version);
	parse_number(line, "have non-empty execution profile", ": ", &log->profiled_count);
	parse_number(line, "have non-empty execution profile", " out of ", &log->function_count);
	parse_number(line, "have invalid (possibly stale) profile", ": ", &log->stale_count);
	parse_number(line, "belong to functions with invalid", ": ", &log->stale_sample_count);
	parse_number(line, "belong to functions with invalid", " out of ", &log->sample_count);
	parse_number(line, "basic block reordering", "modified layout of ", &log->reordered_count);
	if (!bm_starts_with(line, "BOLT-INFO"))
		snprintf(log->diagnostics[get_diagnostic_slot(log->diagnostic_count++)],
			 sizeof(*log->diagnostics), "%s", line);
}

void bm_bolt_log_append_diagnostics(const struct bm_bolt_log *log, struct bm_error *err)
{
	uint64_t omitted_count =
		log->diagnostic_count - MIN(log->diagnostic_count, BM_COUNT(log->diagnostics));

	for (uint64_t i = 0; i < log->diagnostic_count; i++) {
		if (i == BM_BOLT_LOG_EDGE_LINES && omitted_count) {
			bm_error_add_line(err, "[%" PRIu64 " more lines; --verbose prints them]",
					  omitted_count);
			i += omitted_count;
		}
		bm_error_add_line(err, "%s", log->diagnostics[get_diagnostic_slot(i)]);
	}
}
