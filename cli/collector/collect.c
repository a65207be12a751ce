/* collect.c: the collect command, which fills a ring file from a target or a recording. */
#include "aggregator/aggregate.h"
#include "cli/cli.h"
#include "cli/collector/target_args.h"
#include "collector/collector.h"
#include "collector/output/ring_writer.h"
#include "common/util.h"

#include <inttypes.h>
#include <sys/stat.h>

static constexpr uint64_t LIVE_CAPACITY = 64 * BM_MIB;
static constexpr uint64_t REPLAY_CAPACITY_MAX = 128 * BM_MIB;

static constexpr int OPTION_RING_SIZE = 0x100;

struct collect_args {
	struct bm_collector_options collector;
	struct bm_ring_writer_options ring;
	const char *replay_path;
};

#define FIELD(member) BM_FIELD_KEY(struct collect_args, member)

static const struct argp_option options[] = {
	{ "ring", FIELD(ring.directory), "DIR", 0, "Directory of the ring file; created if missing", 0 },
	{ "ring-size", OPTION_RING_SIZE, "MIB", 0,
	  "Ring capacity (default 64; for a replay, the recording's size, up to 128)", 0 },
	{ "replay", FIELD(replay_path), "FILE", 0,
	  "Write a perf.data to the ring, blocking while the ring is full", 0 },
	{ "host", FIELD(ring.labels.host), "NAME", 0,
	  "The host label of a server's windows (default: this host's name)", 0 },
	{ "service", FIELD(ring.labels.service), "NAME", 0,
	  "The service label of a server's windows (default: " BM_DEFAULT_SERVICE ")", 0 },
	{},
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct collect_args *args = state->input;
	struct bm_collector_options *live = &args->collector;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = live;
		return 0;
	case OPTION_RING_SIZE:
		args->ring.capacity = BM_MIB * bm_cli_parse_integer(state, "--ring-size", text,
								    BM_RING_CAPACITY_MIN / BM_MIB, 1 << 20);
		return 0;
	case ARGP_KEY_END:
		if (!args->ring.directory || !args->ring.directory[0])
			argp_error(state, "--ring DIR is required");
		if (!args->replay_path && live->target == BM_TARGET_NONE)
			argp_error(
				state,
				"no target given; use -p PID, --cgroup DIR, -a, -- COMMAND or --replay FILE");
		if (args->replay_path &&
		    (live->target != BM_TARGET_NONE || live->duration || live->frequency ||
		     live->overhead > 0 || live->has_call_stacks || live->source != BM_REQUESTED_AUTO))
			argp_error(
				state,
				"--replay takes no target, -d, --source, --call-stacks, --overhead or --frequency");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc =
		"--ring DIR (-p PID[,PID...] | --cgroup DIR | -a | -- COMMAND...)\n--ring DIR --replay FILE",
	.doc = "Write samples into a ring file, for serve, convert or report to read.\v"
	       "Examples:\n  branchmill collect --ring /run/branchmill -a\n  branchmill collect --ring rings -p 1234 --service shop",
	.children = bm_target_args_children,
};

static int collect_live(struct collect_args *args, struct bm_error *err)
{
	struct bm_collector *collector = nullptr;
	struct bm_ring_writer *ring = nullptr;
	int rc = bm_collector_open(&args->collector, &collector, err);

	args->ring.capacity = args->ring.capacity ?: LIVE_CAPACITY;
	rc = rc ?: bm_ring_writer_create(&args->ring, &ring, err);
	rc = rc ?: bm_collector_run(collector, ring, nullptr, err);
	if (!rc && bm_ring_writer_get_lost(ring))
		bm_warn(&bm_cli_warning_logger,
			"%" PRIu64 " samples were dropped because the ring was full; raise --ring-size",
			bm_ring_writer_get_lost(ring));
	bm_collector_close(collector);
	bm_ring_writer_close(ring);
	return rc;
}

static int measure_batch(void *context, const void *, size_t size, struct bm_error *err)
{
	uint64_t *total_size = context;

	*total_size += bm_ring_get_stride(size);
	if (*total_size >= REPLAY_CAPACITY_MAX)
		return bm_fail(err, -EFBIG, "the recording exceeds the maximum default ring capacity");
	return 0;
}

/* The file size of a compressed recording does not predict the ring capacity, so a dry run measures it,
 * unless the file already exceeds REPLAY_CAPACITY_MAX. */
static uint64_t compute_replay_capacity(const char *path, const struct stat *status)
{
	struct bm_error ignored; /* The replay itself reports any error. */
	uint64_t total_size = 0;

	if (!(S_ISREG(status->st_mode) || S_ISDIR(status->st_mode)) ||
	    (uint64_t)status->st_size >= REPLAY_CAPACITY_MAX)
		return REPLAY_CAPACITY_MAX;
	bm_aggregate_replay(path, measure_batch, &total_size, nullptr, &ignored);
	return MIN(MAX(roundup(total_size, BM_MIB), BM_RING_CAPACITY_MIN), REPLAY_CAPACITY_MAX);
}

static int write_batch(void *ring, const void *records, size_t size, struct bm_error *err)
{
	return bm_ring_writer_append(ring, records, size, err);
}

static int collect_replay(struct collect_args *args, struct bm_error *err)
{
	struct stat status = { .st_mode = S_IFIFO };
	struct bm_ring_writer *ring = nullptr;

	if (strcmp(args->replay_path, "-") != 0 && stat(args->replay_path, &status))
		return bm_fail_errno(err, "%s: cannot read", args->replay_path);
	args->ring.is_blocking = true;
	args->ring.capacity = args->ring.capacity ?: compute_replay_capacity(args->replay_path, &status);

	int rc = bm_ring_writer_create(&args->ring, &ring, err);

	rc = rc ?: bm_aggregate_replay(args->replay_path, write_batch, ring, &bm_cli_warning_logger, err);
	if (!rc)
		bm_ring_writer_finish(ring, BM_RING_FINISHED);
	bm_ring_writer_close(ring);
	return rc;
}

int bm_run_collect(int argc, char **argv)
{
	struct collect_args args = { .ring.logger = &bm_cli_warning_logger };
	struct bm_error err;

	argp_parse(&parser, argc, argv, ARGP_IN_ORDER, nullptr, &args);
	bm_labels_set_defaults(&args.ring.labels);
	args.collector.stop = args.ring.stop = bm_cli_catch_signals();

	int rc = args.replay_path ? collect_replay(&args, &err) : collect_live(&args, &err);

	bm_vec_free(&args.collector.pids);
	return rc ? bm_cli_report_error(&err) : 0;
}
