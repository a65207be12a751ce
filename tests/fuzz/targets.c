#include "tests/fuzz/targets.h"

#include "common/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Targets with the same function have different seeds, and therefore reach different parsers. */
static const struct {
	const char *name;
	fuzz_target *function;
} targets[] = {
	{ "perf_file", fuzz_input_file },
	{ "perf_pipe", fuzz_input_file },
	{ "compressed", fuzz_input_file },
	{ "preagg", fuzz_input_file },
	{ "script", fuzz_input_file },
	{ "autofdo_text", fuzz_input_file },
	{ "propeller", fuzz_input_file },
	{ "spe", fuzz_spe_trace },
	{ "ring", fuzz_ring },
	{ "bmprof", fuzz_bmprof },
	{ "manifest", fuzz_manifest },
	{ "window_names", fuzz_window_names },
	{ "http_query", fuzz_http_query },
	{ "archive_path", fuzz_archive_path },
	{ "s3_listing", fuzz_s3_listing },
	{ "bat", fuzz_bat },
	{ "block_map", fuzz_block_map },
	{ "eh_frame", fuzz_eh_frame },
	{ "plt", fuzz_plt },
	{ "go_table", fuzz_go_table },
	{ "mapping", fuzz_mapping },
	{ "dwarf", fuzz_dwarf },
	{ "dwp", fuzz_dwarf },
	{ "line_table", fuzz_line_table },
	{ "pseudo_probes", fuzz_pseudo_probes },
	{ "bolt_log", fuzz_bolt_log },
	{ "unwind_table", fuzz_unwind_table },
	{ "xsave", fuzz_xsave },
};

fuzz_target *find_fuzz_target(const char *name, size_t length)
{
	for (size_t i = 0; i < BM_COUNT(targets); i++)
		if (strlen(targets[i].name) == length && !memcmp(name, targets[i].name, length))
			return targets[i].function;
	return nullptr;
}

void fail_check(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
	abort();
}

FILE *create_memory_file(char path[TEMPORARY_PATH_SIZE])
{
	FILE *file = fdopen(memfd_create("fuzz", MFD_CLOEXEC), "w");

	FUZZ_CHECK(file);
	snprintf(path, TEMPORARY_PATH_SIZE, "/proc/self/fd/%d", fileno(file));
	return file;
}

FILE *create_file(const char *directory, const char *name, char path[TEMPORARY_PATH_SIZE])
{
	snprintf(path, TEMPORARY_PATH_SIZE, "%s/%s", directory, name);

	FILE *file = fopen(path, "we");

	FUZZ_CHECK(file);
	return file;
}

char *copy_as_string(const uint8_t *data, size_t size)
{
	char *text = strndup(size ? (const char *)data : "", size);

	FUZZ_CHECK(text);
	return text;
}
