#include "cli/input_args.h"

#include "cli/cli.h"
#include "cli/progress_line.h"
#include "cli/s3_args.h"
#include "common/parallel.h"
#include "common/time_parser.h"

#include <malloc.h>

enum {
	OPTION_PID = 0x200,
	OPTION_TIME,
	OPTION_MAX_SAMPLES,
	OPTION_ROOT,
	OPTION_SINCE,
	OPTION_UNTIL,
	OPTION_BUILD_ID,
	OPTION_TARGET,
};

#define FIELD(member) BM_FIELD_KEY(struct bm_input_args, member)

static const struct argp_option options[] = {
	{ "binary", 'b', "BINARY", 0, "The binary to select, matched by build ID, else by file name", 0 },
	{ "profiled-name", FIELD(export.profiled_name), "NAME", 0,
	  "The name or path under which BINARY was profiled", 0 },
	{ "root", OPTION_ROOT, "DIR", 0,
	  "Look for sampled binaries under DIR first, as for a container; may be repeated", 0 },
	{ "event", FIELD(aggregate.read.filter.event), "NAME", 0,
	  "Count this event (default: the one with branch stacks, else cycles)", 0 },
	{ "pid", OPTION_PID, "PID[,PID]", 0, "Count only these processes", 0 },
	{ "time", OPTION_TIME, "START,END", 0,
	  "Count only between these times, in seconds as perf script prints them; either may be omitted", 0 },
	{ "max-samples", OPTION_MAX_SAMPLES, "N", 0,
	  "Count only the first N selected samples of each recording", 0 },
	{ "since", OPTION_SINCE, "TIME", 0,
	  "For a store, read only the windows that end after TIME: 7d, 90m, 2027-01-31T14:00Z or @SECONDS",
	  0 },
	{ "until", OPTION_UNTIL, "TIME", 0, "For a store, read only the windows that start before TIME", 0 },
	{ "host", FIELD(aggregate.query.filter.labels.host), "NAME", 0,
	  "For a store, read only the windows of this host", 0 },
	{ "service", FIELD(aggregate.query.filter.labels.service), "NAME", 0,
	  "For a store, read only the windows of this service", 0 },
	{ "build-id", OPTION_BUILD_ID, "HEX", 0,
	  "For a store, read only the windows of this binary; 8 digits or more suffice", 0 },
	{ "strict", FIELD(aggregate.read.is_strict), nullptr, 0,
	  "Fail at an unusable input, instead of skipping it", 0 },
	{ "threads", 'j', "N", 0,
	  "Number of threads (default: one per available CPU, but at most 8 for counting a recording)", 0 },
	{},
};

static void parse_pids(struct argp_state *state, char *text, struct bm_sample_filter *selection)
{
	while (text) {
		uint64_t pid = bm_cli_parse_integer(state, "--pid", strsep(&text, ","), 0, INT32_MAX);

		if (!bm_vec_push(&selection->pids, (uint32_t)pid))
			argp_failure(state, BM_EXIT_FAILED, ENOMEM, "--pid");
	}
}

/* Converts decimal seconds to nanoseconds. Uses integers, because a double lacks the precision. */
static uint64_t parse_timestamp(struct argp_state *state, char *text)
{
	const char *integer_part = strsep(&text, ".");
	char nanoseconds[] = "000000000";

	if (text)
		memcpy(nanoseconds, text, strnlen(text, sizeof(nanoseconds) - 1));

	uint64_t seconds = *integer_part ? bm_cli_parse_integer(state, "--time", integer_part, 0,
								UINT64_MAX / BM_SECOND - 1)
					 : 0;

	return seconds * BM_SECOND + bm_cli_parse_integer(state, "--time", nanoseconds, 0, BM_SECOND - 1);
}

static void parse_time_range(struct argp_state *state, char *text, struct bm_sample_filter *selection)
{
	char *start = strsep(&text, ",");

	if (!text) {
		argp_error(state, "--time takes START,END, such as 120.5,130 or ,130");
		return;
	}

	bool has_end = *text;

	selection->start = parse_timestamp(state, start);
	selection->end = parse_timestamp(state, text);
	if (has_end && selection->end < MAX(selection->start, 1))
		argp_error(state, "--time: END must not be before START");
}

static uint64_t parse_wall_time(struct argp_state *state, const char *option, const char *text)
{
	uint64_t seconds = 0;

	if (!bm_time_parse(text, (uint64_t)time(nullptr), &seconds))
		argp_error(state, "%s takes " BM_TIME_FORMATS ", not \"%s\"", option, text);
	return seconds;
}

void bm_cli_add_root(struct argp_state *state, struct bm_roots *roots, const char *directory)
{
	if (!bm_roots_add(roots, directory))
		argp_error(state, "--root can be given at most %d times", (int)BM_ROOTS_MAX);
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct bm_input_args *args = state->input;
	struct bm_window_filter *filter = &args->aggregate.query.filter;
	struct bm_read_options *read = &args->aggregate.read;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->aggregate.s3;
		read->logger = args->export.logger = &bm_cli_warning_logger;
		return 0;
	case 'b':
		if (args->export.profiled_paths.count == BM_PROFILED_PATHS_MAX)
			argp_error(state, "-b can be given at most %d times", BM_PROFILED_PATHS_MAX);
		else
			args->export.profiled_paths.items[args->export.profiled_paths.count++] = text;
		return 0;
	case OPTION_ROOT:
		bm_cli_add_root(state, &args->export.roots, text);
		return 0;
	case OPTION_PID:
		parse_pids(state, text, &read->filter);
		return 0;
	case OPTION_TIME:
		parse_time_range(state, text, &read->filter);
		return 0;
	case OPTION_MAX_SAMPLES:
		read->filter.max_samples = bm_cli_parse_integer(state, "--max-samples", text, 1, INT64_MAX);
		return 0;
	case OPTION_SINCE:
		filter->since = parse_wall_time(state, "--since", text);
		return 0;
	case OPTION_UNTIL:
		filter->until = parse_wall_time(state, "--until", text) ?: 1; /* 0 means no limit. */
		return 0;
	case OPTION_BUILD_ID:
		if (!bm_window_filter_set_build_id(filter, text))
			argp_error(state, "--build-id takes pairs of hexadecimal digits, not \"%s\"", text);
		return 0;
	case 'j':
		read->threads = (unsigned)bm_cli_parse_integer(state, "-j", text, 1, BM_THREADS_MAX);
		args->export.threads = read->threads;
		return 0;
	case ARGP_KEY_ARGS:
		args->paths = state->argv + state->next;
		args->count = (size_t)(state->argc - state->next);
		return 0;
	case ARGP_KEY_END:
		if (!args->count)
			argp_error(state, "no INPUT given");
		if (args->export.profiled_name && !args->export.profiled_paths.count)
			argp_error(state, "--profiled-name needs -b");
		if (!args->export.is_target && args->export.profiled_paths.count)
			args->export.binary_path =
				args->export.profiled_paths.items[args->export.profiled_paths.count - 1];
		if (filter->until && filter->until <= filter->since)
			argp_error(state, "--until must be later than --since");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp parser = { options, parse_option, .children = bm_s3_args_children };
const struct argp_child bm_input_args_children[] = { { .argp = &parser }, {} };

static const struct argp_option target_options[] = {
	{ "target", OPTION_TARGET, "BINARY", 0,
	  "Map the profile to BINARY, another build of the program; -b then names each build that ran", 0 },
	{},
};

static error_t parse_target_option(int key, char *text, struct argp_state *state)
{
	struct bm_input_args *args = state->input;

	if (key == ARGP_KEY_INIT) {
		state->child_inputs[0] = args;
	} else if (key == OPTION_TARGET) {
		args->export.binary_path = text;
		args->export.is_target = true;
	} else {
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static const struct argp target_parser = { target_options, parse_target_option,
					   .children = bm_input_args_children };
const struct argp_child bm_mapping_args_children[] = { { .argp = &target_parser }, {} };

void bm_input_args_use_archives(struct bm_input_args *args)
{
	args->archive_options = (struct bm_archive_options){ args->aggregate.s3, UINT64_MAX };
	args->export.roots.archives =
		bm_archives_make((const char *const *)args->paths, args->count, &args->archive_options);
}

int bm_input_args_read(struct bm_input_args *args, struct bm_profile **profile, struct bm_error *err)
{
	struct bm_progress progress = {};
	struct bm_aggregate_options aggregate = args->aggregate;
	int rc = 0;

	/* By default a thread's heap grows one page at a time, and each expansion blocks the other threads.
	 */
	mallopt(M_TOP_PAD, 16 * BM_MIB);
	mallopt(M_MMAP_THRESHOLD, 4 * BM_MIB);
	if (!args->export.roots.archives.count)
		bm_input_args_use_archives(args);
	/* Open the binary first, so that an invalid -b path fails before the inputs are read. */
	if (args->export.binary_path) {
		struct bm_elf file;

		rc = bm_elf_open(&file, args->export.binary_path, err);
		if (!rc && !args->export.profiled_name && !args->export.is_target)
			bm_window_format_id_key(&file.build_id, aggregate.query.preferred_key);
		bm_elf_close(&file);
	}
	aggregate.read.progress = &progress;
	aggregate.read.skips_contexts = !args->export.format || !args->export.format->uses_contexts;
	bm_cli_progress_start("reading", &progress);
	rc = rc
		     ?: bm_aggregate_inputs((const char *const *)args->paths, args->count, &aggregate,
					    profile, err);
	bm_cli_progress_stop();
	bm_vec_free(&args->aggregate.read.filter.pids);
	return rc;
}
