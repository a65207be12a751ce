#include "exporter/report/diff.h"
#include "aggregator/store/snapshot.h"
#include "cli/cli.h"
#include "cli/input_args.h"
#include "common/atomic_file.h"

enum {
	OPTION_TOP = 0x100,
	OPTION_BY,
	OPTION_MIN_OVERLAP,
};

struct diff_args {
	struct bm_input_args input;
	struct bm_diff_options diff;
	const char *second_binary, *second_name;
	bool writes_json;
};

#define FIELD(member) BM_FIELD_KEY(struct diff_args, member)

static const struct argp_option options[] = {
	{ "binary-b", 'B', "BINARY", 0,
	  "The binary of B, if it is another build; functions are matched by name", 0 },
	{ "profiled-name-b", FIELD(second_name), "NAME", 0,
	  "The name or path under which the binary of B was profiled, if not that of A", 0 },
	{ "min-overlap", OPTION_MIN_OVERLAP, "PERCENT", 0, "Exit with status 1 if the overlap is lower", 0 },
	{ "by", OPTION_BY, "edges|functions", 0,
	  "The overlap metric for --min-overlap (default: edges, if both profiles have branches and there is no -B)",
	  0 },
	{ "top", OPTION_TOP, "N", 0, "List N functions (default: 10)", 0 },
	{ "json", FIELD(writes_json), nullptr, 0, "Write JSON", 0 },
	{},
};

static enum bm_overlap parse_overlap(struct argp_state *state, const char *text)
{
	for (enum bm_overlap overlap = 0; overlap < BM_OVERLAPS; overlap++)
		if (!strcmp(text, bm_overlap_names[overlap]))
			return overlap;
	argp_error(state, "--by takes edges or functions, not \"%s\"", text);
	return BM_OVERLAPS;
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct diff_args *args = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->input;
		return 0;
	case 'B':
		args->second_binary = text;
		args->diff.is_by_name = true;
		return 0;
	case OPTION_MIN_OVERLAP:
		args->diff.minimum = bm_cli_parse_double(state, "--min-overlap", text, 0, 100);
		return 0;
	case OPTION_BY:
		args->diff.by = parse_overlap(state, text);
		return 0;
	case OPTION_TOP:
		args->diff.top = bm_cli_parse_integer(state, "--top", text, 1, INT32_MAX);
		return 0;
	case ARGP_KEY_END:
		if (args->input.count != 2)
			argp_error(
				state,
				"two inputs are needed, A and B; `branchmill convert` merges several into one");
		else if (!strcmp(args->input.paths[0], "-") && !strcmp(args->input.paths[1], "-"))
			argp_error(state, "only one of A and B can be standard input");
		if (!args->input.export.binary_path)
			argp_error(state, "no binary given; name it with -b");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "A B -b BINARY",
	.doc = "Print the overlap of two profiles of a binary, and the functions that changed most.\v"
	       "Examples:\n  branchmill diff shipped.bmprof today.bmprof -b ./app --min-overlap 80\n"
	       "  branchmill diff old.data new.data -b old/app -B new/app",
	.children = bm_input_args_children,
};

static bool is_window_input(const char *input)
{
	return bm_is_s3_address(input) || bm_is_store(input);
}

static int read_side(const struct diff_args *args, size_t side, struct bm_profile **profile,
		     struct bm_analysis *code, struct bm_error *err)
{
	const struct bm_sample_filter *selection = &args->input.aggregate.read.filter;
	struct bm_input_args input = args->input;

	input.paths += side;
	input.count = 1;
	if (side && args->second_binary)
		input.export.binary_path = args->second_binary;
	if (side && args->second_name)
		input.export.profiled_name = args->second_name;
	/* Window filters apply only to the store, so that a file can be compared with a filtered store. */
	if (!is_window_input(*input.paths) && is_window_input(args->input.paths[!side]))
		input.aggregate.query.filter = (struct bm_window_filter){};
	/* bm_input_args_read() frees the PID list, so each side needs a copy. */
	input.aggregate.read.filter.pids = (typeof(selection->pids)){};
	if (!bm_vec_append(&input.aggregate.read.filter.pids, selection->pids.items, selection->pids.count))
		return bm_fail_memory(err);

	int rc = bm_input_args_read(&input, profile, err);

	if (rc)
		return rc;
	rc = bm_analysis_open(code, *profile, &input.export, true, err);
	return rc ? bm_fail(err, rc, "%s: %s", *input.paths, err->message) : 0;
}

static int write_diff(const struct diff_args *args, const struct bm_diff *diff, struct bm_error *err)
{
	struct bm_atomic_file out = {};
	int rc = bm_atomic_file_open(&out, "-", err);
	struct bm_terminal terminal = bm_cli_get_terminal(out.stream);

	if (!rc && args->writes_json)
		rc = bm_diff_write_json(diff, args->input.paths, out.stream, err);
	else if (!rc)
		bm_diff_write_text(diff, args->input.paths, &terminal);
	if (terminal.is_out_of_memory)
		rc = bm_fail_memory(err);
	rc = rc ?: bm_atomic_file_commit(&out, err);
	bm_atomic_file_discard(&out);
	return rc;
}

int bm_run_diff(int argc, char **argv)
{
	struct diff_args args = { .diff = { .top = BM_DEFAULT_TOP, .by = BM_OVERLAPS } };
	struct bm_profile *profiles[2] = {};
	struct bm_analysis code_profiles[2] = {};
	struct bm_error err;
	int rc = 0;

	argp_parse(&parser, argc, argv, 0, nullptr, &args);
	bm_input_args_use_archives(&args.input);

	struct bm_diff diff = { .sides = { &code_profiles[0], &code_profiles[1] }, .options = args.diff };

	for (size_t side = 0; !rc && side < 2; side++)
		rc = read_side(&args, side, &profiles[side], &code_profiles[side], &err);
	rc = rc ?: bm_diff_compare(&diff, &err);
	rc = rc ?: write_diff(&args, &diff, &err);
	if (!rc && !bm_diff_meets_minimum(&diff))
		rc = bm_fail(&err, -ERANGE, "the overlap of %s is %g%%, below the minimum of %g%%",
			     bm_overlap_names[diff.options.by], diff.overlaps[diff.options.by],
			     diff.options.minimum);
	bm_diff_free(&diff);
	for (size_t side = 0; side < 2; side++) {
		bm_analysis_close(&code_profiles[side]);
		bm_profile_free(profiles[side]);
	}
	bm_vec_free(&args.input.aggregate.read.filter.pids);
	return rc ? bm_cli_report_error(&err) : 0;
}
