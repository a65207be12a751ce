#include "cli/collector/target_args.h"

#include "cli/cli.h"
#include "common/util.h"

#include <ctype.h>

enum {
	OPTION_CGROUP = 0x200,
	OPTION_SOURCE,
	OPTION_OVERHEAD,
	OPTION_CALL_STACKS,
};

/* Default overhead budgets: low for a running service, higher for a command that is started to be profiled.
 */
static constexpr double ATTACH_OVERHEAD = 0.01;
static constexpr double LAUNCH_OVERHEAD = 0.2;
static constexpr double DURATION_MAX_SECONDS = 1e9;

static const struct argp_option target_options[] = {
	{ "pid", 'p', "PID[,PID...]", 0, "Sample running processes and their descendants", 0 },
	{ "cgroup", OPTION_CGROUP, "DIR", 0, "Sample a cgroup v2 and its descendants", 0 },
	{ "all", 'a', nullptr, 0, "Sample every process", 0 },
	{ "duration", 'd', "TIME", 0,
	  "Stop after this time, such as 2.5, 90s or 1m; a command is then sent SIGTERM", 0 },
	{ "source", OPTION_SOURCE, "SOURCE", 0, "auto (the default), hardware, walk or ip", 0 },
	{ "call-stacks", OPTION_CALL_STACKS, nullptr, 0, "Also record the call stack of each sample", 0 },
	{ "overhead", OPTION_OVERHEAD, "PERCENT", 0,
	  "Sampling overhead budget, relative to the target's CPU time (default 1; 20 for a command)", 0 },
	{ "frequency", 'F', "HZ", 0,
	  "Instead of a budget, a fixed number of samples per second of a busy CPU", 0 },
	{},
};

static void set_target(struct argp_state *state, enum bm_target_kind kind)
{
	struct bm_collector_options *options = state->input;

	if (options->target != BM_TARGET_NONE && (options->target != kind || kind == BM_TARGET_CGROUP))
		argp_error(state, "give only one of -p, --cgroup, -a and a command");
	options->target = kind;
}

static void add_pids(struct argp_state *state, const char *list)
{
	struct bm_collector_options *options = state->input;

	/* Splitting argv itself would change the command line that ps shows. */
	for (char *remaining = strdupa(list); remaining;) {
		uint64_t pid = bm_cli_parse_integer(state, "-p", strsep(&remaining, ","), 1, INT32_MAX);

		if (!bm_vec_push(&options->pids, (uint32_t)pid))
			argp_failure(state, BM_EXIT_FAILED, ENOMEM, "-p");
	}
}

static enum bm_requested_source parse_source(struct argp_state *state, const char *name)
{
	static const char *const names[] = {
		[BM_REQUESTED_AUTO] = "auto",
		[BM_REQUESTED_HARDWARE] = "hardware",
		[BM_REQUESTED_WALK] = "walk",
		[BM_REQUESTED_IP] = "ip",
	};

	for (size_t i = 0; i < BM_COUNT(names); i++)
		if (!strcmp(name, names[i]))
			return (enum bm_requested_source)i;
	argp_error(state, "--source must be auto, hardware, walk or ip, not '%s'", name);
	return BM_REQUESTED_AUTO;
}

/* Returns nanoseconds. A number without a unit is in seconds, and may have a fraction. */
static uint64_t parse_duration(struct argp_state *state, const char *text)
{
	bool has_unit = *text && isalpha((unsigned char)text[strlen(text) - 1]);
	double seconds = has_unit ? (double)bm_cli_parse_duration(state, "-d", text)
				  : bm_cli_parse_double(state, "-d", text, 0.001, DURATION_MAX_SECONDS);

	return (uint64_t)(MIN(seconds, DURATION_MAX_SECONDS) * BM_SECOND);
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct bm_collector_options *options = state->input;

	switch (key) {
	case 'p':
		set_target(state, BM_TARGET_PIDS);
		add_pids(state, text);
		return 0;
	case OPTION_CGROUP:
		set_target(state, BM_TARGET_CGROUP);
		options->cgroup = text;
		return 0;
	case 'a':
		set_target(state, BM_TARGET_ALL);
		return 0;
	case ARGP_KEY_ARGS:
		set_target(state, BM_TARGET_COMMAND);
		options->command = state->argv + state->next;
		state->next = state->argc;
		return 0;
	case 'd':
		options->duration = parse_duration(state, text);
		return 0;
	case OPTION_SOURCE:
		options->source = parse_source(state, text);
		return 0;
	case OPTION_CALL_STACKS:
		options->has_call_stacks = true;
		return 0;
	case OPTION_OVERHEAD:
		options->overhead = bm_cli_parse_double(state, "--overhead", text, 0.01, 100) / 100;
		return 0;
	case 'F':
		options->frequency = (unsigned)bm_cli_parse_integer(state, "--frequency", text, 1, 100000);
		return 0;
	/* This follows the parent's checks, which must see the options without defaults. */
	case ARGP_KEY_SUCCESS:
		if (options->frequency && options->overhead > 0)
			argp_error(state, "give only one of --overhead and --frequency");
		if (!options->frequency && options->overhead <= 0)
			options->overhead =
				options->target == BM_TARGET_COMMAND ? LAUNCH_OVERHEAD : ATTACH_OVERHEAD;
		options->logger = &bm_cli_warning_logger;
		return 0;
	default:
		return ARGP_ERR_UNKNOWN;
	}
}

static const struct argp parser = { .options = target_options, .parser = parse_option };
const struct argp_child bm_target_args_children[] = { { .argp = &parser }, {} };
