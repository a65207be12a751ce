#include "exporter/report/report.h"
#include "cli/cli.h"
#include "cli/input_args.h"
#include "common/atomic_file.h"
#include "exporter/report/hotspots.h"
#include "exporter/report/mapping_report.h"
#include "exporter/report/terminal_heatmap.h"

enum {
	OPTION_TOP = 0x100,
	OPTION_MIN_MATCHED,
};

struct report_args {
	struct bm_input_args input;
	size_t row_count;   /* --top; 0 if not given. */
	double min_matched; /* in percent */
	bool has_min_matched, writes_json, draws_heatmap;
};

#define FIELD(member) BM_FIELD_KEY(struct report_args, member)

static const struct argp_option options[] = {
	{ "json", FIELD(writes_json), nullptr, 0, "Write JSON", 0 },
	{ "top", OPTION_TOP, "N", 0, "With -b, list N functions and branches (default: 10)", 0 },
	{ "heatmap", FIELD(draws_heatmap), nullptr, 0, "With -b, draw a heatmap of the binary instead", 0 },
	{ "min-matched", OPTION_MIN_MATCHED, "PERCENT", 0,
	  "With --target, exit with status 1 if less of the profile matches the target", 0 },
	{},
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct report_args *args = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->input;
		return 0;
	case OPTION_TOP:
		args->row_count = bm_cli_parse_integer(state, "--top", text, 1, INT32_MAX);
		return 0;
	case OPTION_MIN_MATCHED:
		args->min_matched = bm_cli_parse_double(state, "--min-matched", text, 0, 100);
		args->has_min_matched = true;
		return 0;
	case ARGP_KEY_END:
		if (args->has_min_matched && (!args->input.export.is_target || args->draws_heatmap))
			argp_error(state, "--min-matched needs --target, and is incompatible with --heatmap");
		if ((args->row_count || args->draws_heatmap) && !args->input.export.binary_path)
			argp_error(state, "%s needs -b", args->row_count ? "--top" : "--heatmap");
		if (args->draws_heatmap && (args->writes_json || args->row_count))
			argp_error(state, "--heatmap is incompatible with %s",
				   args->writes_json ? "--json" : "--top");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "INPUT...",
	.doc = "Summarize recordings, profiles, ring directories and stores. With -b, also show that binary's hottest "
	       "functions and branches, and whether layout optimization is likely to help. With --target, also show "
	       "how much of the profile matches that build.\v"
	       "Examples:\n  branchmill report --json branchmill.bmprof\n"
	       "  branchmill report perf.data -b ./app --top 20\n"
	       "  branchmill report old.bmprof -b old/app --target ./app --min-matched 80\n"
	       "  branchmill report perf.data -b ./app --heatmap",
	.children = bm_mapping_args_children,
};

static int draw_heatmap(const struct report_args *args, const struct bm_profile *profile, FILE *out,
			struct bm_error *err)
{
	struct bm_terminal terminal = bm_cli_get_terminal(out);
	struct bm_analysis code;
	int rc = bm_analysis_open(&code, profile, &args->input.export, false, err);

	rc = rc ?: bm_terminal_draw_heatmap(&code, &terminal, err);
	bm_analysis_close(&code);
	return terminal.is_out_of_memory ? bm_fail_memory(err) : rc;
}

/* mapping and hotspots may be NULL. */
static int write_report(const struct report_args *args, const struct bm_profile *profile,
			const bm_binary_stats_vec *binary_stats, const struct bm_mapping_report *mapping,
			const struct bm_hotspots *hotspots, FILE *out, struct bm_error *err)
{
	struct bm_terminal terminal = bm_cli_get_terminal(out);

	if (args->writes_json)
		return bm_report_write_json(profile, binary_stats, mapping, hotspots, out, err);
	bm_report_write_text(profile, binary_stats, out);
	if (mapping)
		bm_mapping_report_write_text(mapping, &terminal);
	if (hotspots)
		bm_hotspots_write_text(hotspots, &terminal);
	return terminal.is_out_of_memory ? bm_fail_memory(err) : 0;
}

static int report_totals(const struct report_args *args, const struct bm_profile *profile, FILE *out,
			 struct bm_error *err)
{
	struct bm_export_options quiet_options = args->input.export;
	bm_binary_stats_vec binary_stats = {};
	struct bm_elf file;

	/* report_hotspots() has already printed the warnings for the binary. */
	quiet_options.logger = nullptr;

	int rc = bm_export_select_binaries(profile, &quiet_options, &file, &binary_stats, err);

	rc = rc ?: write_report(args, profile, &binary_stats, nullptr, nullptr, out, err);
	bm_vec_free(&binary_stats);
	bm_elf_close(&file);
	return rc;
}

static int report_hotspots(const struct report_args *args, const struct bm_profile *profile, FILE *out,
			   struct bm_error *err)
{
	struct bm_hotspots hotspots = {};
	struct bm_error cause;
	struct bm_analysis code;
	int rc = bm_analysis_open(&code, profile, &args->input.export, true, &cause);

	if (!rc) {
		rc = bm_hotspots_find(&hotspots, &code, &args->input.export,
				      args->row_count ?: BM_DEFAULT_TOP, err);
		rc = rc ?: write_report(args, profile, &code.target.matches, nullptr, &hotspots, out, err);
	} else if (rc == -ENOMEM) {
		*err = cause;
	} else if (!(rc = report_totals(args, profile, out, err))) {
		/* The totals do not depend on the binary's contents, and help to diagnose the error. */
		bm_cli_log("warning: only totals are reported: %s", cause.message);
	}
	bm_hotspots_free(&hotspots);
	bm_analysis_close(&code);
	return rc;
}

/* Sets *matched to the percentage of the counts that match the target. */
static int report_mapping(const struct report_args *args, const struct bm_profile *profile, FILE *out,
			  double *matched, struct bm_error *err)
{
	size_t row_count = args->row_count ?: BM_DEFAULT_TOP;
	bm_binary_stats_vec binary_stats = {};
	struct bm_mapping_report mapping = {};
	struct bm_hotspots hotspots = {};
	struct bm_analysis code;
	int rc = bm_analysis_open(&code, profile, &args->input.export, true, err);

	rc = rc ?: bm_mapping_report_init(&mapping, &code.target, row_count, args->min_matched, err);
	rc = rc ?: bm_hotspots_find(&hotspots, &code, &args->input.export, row_count, err);
	rc = rc ?: bm_binary_stats_collect(profile, &binary_stats, err);
	rc = rc ?: write_report(args, profile, &binary_stats, &mapping, &hotspots, out, err);
	if (!rc)
		*matched = bm_mapping_report_get_matched(&mapping);
	bm_vec_free(&binary_stats);
	bm_hotspots_free(&hotspots);
	bm_vec_free(&mapping.functions);
	bm_analysis_close(&code);
	return rc;
}

int bm_run_report(int argc, char **argv)
{
	struct report_args args = {};
	struct bm_profile *profile = nullptr;
	struct bm_atomic_file out = {};
	struct bm_error err;
	double matched = 100;

	argp_parse(&parser, argc, argv, 0, nullptr, &args);

	int rc = bm_input_args_read(&args.input, &profile, &err);

	rc = rc ?: bm_atomic_file_open(&out, "-", &err);
	if (!rc && args.input.export.is_target && !args.draws_heatmap)
		rc = report_mapping(&args, profile, out.stream, &matched, &err);
	else if (!rc && args.input.export.binary_path)
		rc = (args.draws_heatmap ? draw_heatmap : report_hotspots)(&args, profile, out.stream, &err);
	else if (!rc)
		rc = report_totals(&args, profile, out.stream, &err);
	rc = rc ?: bm_atomic_file_commit(&out, &err);
	if (!rc && matched < args.min_matched)
		rc = bm_fail(&err, -ERANGE, "%g%% of the profile matches %s, below the minimum of %g%%",
			     matched, args.input.export.binary_path, args.min_matched);
	bm_atomic_file_discard(&out);
	bm_profile_free(profile);
	return rc ? bm_cli_report_error(&err) : 0;
}
