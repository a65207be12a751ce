/* bolt_log_target.c: the target for the parser of llvm-bolt's messages. */
#include "common/error.h"
#include "exporter/optimize/bolt_log.h"
#include "tests/fuzz/targets.h"

#include <stdlib.h>
#include <string.h>

bool fuzz_bolt_log(const uint8_t *data, size_t size)
{
	char *text = copy_as_string(data, size), *remaining = text;
	struct bm_bolt_log log = {};
	struct bm_error err = { "" };
	size_t line_count = 0;

	for (const char *line; (line = strsep(&remaining, "\n")); line_count++)
		bm_bolt_log_add_line(&log, line);
	free(text);
	bm_bolt_log_append_diagnostics(&log, &err);
	FUZZ_CHECK(log.diagnostic_count <= line_count);
	FUZZ_CHECK(strlen(err.message) < sizeof(err.message) - 1);
	return log.version || log.profiled_count;
}
