/* serve.c: the serve command, which aggregates collectors' samples into a store. */
#include "cli/cli.h"
#include "cli/s3_args.h"
#include "cli/serve_http.h"
#include "common/parallel.h"
#include "common/time_parser.h"
#include "common/util.h"
#include "server/server.h"

#include <xxhash.h>

enum {
	OPTION_WINDOW = 0x100,
	OPTION_MAX_SIZE,
};

struct serve_args {
	struct bm_server_options server;
	struct bm_serve_http http;
	struct bm_push_args push;
};

#define FIELD(member) BM_FIELD_KEY(struct serve_args, member)

static const struct argp_option options[] = {
	{ "ring", FIELD(server.ring_directory), "DIR", 0, "Directory of the ring files; created if missing",
	  0 },
	{ "store", FIELD(server.store.directory), "DIR", 0, "Directory of the store; created if missing", 0 },
	{ "drain", FIELD(server.is_draining), nullptr, 0,
	  "Exit once the collectors have finished and the rings are empty", 0 },
	{ "window", OPTION_WINDOW, "TIME", 0, "The length of a new window (default: 10m)", 0 },
	{ "max-age", BM_DURATION_KEY(struct serve_args, server.store.max_age), "TIME", 0,
	  "Delete the store's own windows at this age (default: 30d)", 0 },
	{ "max-size", OPTION_MAX_SIZE, "MIB", 0,
	  "Delete the oldest windows beyond this size (default: 10240)", 0 },
	{ "threads", 'j', "N", 0, "Threads that count and merge (default: 2)", 0 },
	{},
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct serve_args *args = state->input;
	struct bm_store_options *store = &args->server.store;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->http;
		state->child_inputs[1] = &args->push;
		return 0;
	case OPTION_WINDOW:
		store->period = bm_cli_parse_duration(state, "--window", text);
		if (BM_DAY % store->period)
			argp_error(state, "--window must divide a day evenly, as 30s, 10m and 1h do");
		return 0;
	case OPTION_MAX_SIZE:
		store->max_size = BM_MIB * bm_cli_parse_integer(state, "--max-size", text, 1, UINT32_MAX);
		return 0;
	case 'j':
		store->threads = (unsigned)bm_cli_parse_integer(state, "-j", text, 1, BM_THREADS_MAX);
		return 0;
	case ARGP_KEY_END:
		if (!args->server.ring_directory || !*args->server.ring_directory || !store->directory ||
		    !*store->directory)
			argp_error(state, "--ring DIR and --store DIR are required");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp_child children[] = {
	{ &bm_serve_http_parser, 0, "HTTP:", 1 },
	{ .argp = &bm_push_args_parser },
	{},
};

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "--ring DIR --store DIR",
	.doc = "Aggregate collectors' samples into a store of profiles by binary and time.\v"
	       "Example:\n  branchmill serve --ring /run/branchmill --store /var/lib/branchmill",
	.children = children,
};

/* Errors recur in every main-loop iteration, so an identical message is printed at most once per hour. */
static void warn_rate_limited(void *, const char *message)
{
	static struct recent_warning {
		_Atomic uint64_t hash, time;
	} recent_warnings[256];
	uint64_t hash = XXH3_64bits(message, strlen(message));
	uint64_t now = bm_read_clock(CLOCK_MONOTONIC) / BM_SECOND;
	struct recent_warning *entry = &recent_warnings[hash % BM_COUNT(recent_warnings)];

	if (entry->hash == hash && now - entry->time < BM_HOUR)
		return;
	entry->hash = hash;
	entry->time = now;
	bm_warn(&bm_cli_warning_logger, "%s", message);
}

int bm_run_serve(int argc, char **argv)
{
	struct serve_args args = {
		.server.store = {
			.period = UINT64_C(10) * BM_MINUTE,
			.max_age = UINT64_C(30) * BM_DAY,
			.max_size = 10240 * BM_MIB,
			.threads = 2,
			.logger = &(struct bm_logger){ .emit = warn_rate_limited },
			.info_logger = &bm_cli_note_logger,
		},
	};
	struct bm_server *server = nullptr;
	struct bm_error err;

	argp_parse(&parser, argc, argv, 0, nullptr, &args);
	args.server.stop = bm_cli_catch_signals();
	args.server.store.has_backlog = args.push.address;
	bm_serve_http_use_archives(&args.http, args.server.store.directory, &args.push);

	int rc = bm_server_open(&args.server, &server, &err);

	rc = rc ?: bm_serve_http_start(&args.http, &args.server, server, &err);
	rc = rc ?: bm_push_args_start(&args.push, &args.server.store, server, &err);
	rc = rc ?: bm_server_run(server, &err);
	rc = bm_push_args_finish(&args.push, args.server.is_draining, rc, &err);
	bm_serve_http_stop(&args.http);
	bm_server_close(server);
	return rc ? bm_cli_report_error(&err) : 0;
}
