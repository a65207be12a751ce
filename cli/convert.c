#include "cli/convert.h"

#include "cli/cli.h"
#include "cli/progress_line.h"
#include "common/atomic_file.h"
#include "common/string_builder.h"

#include <fnmatch.h>

enum {
	OPTION_GCC = 0x100,
	OPTION_AFTER,
};

enum {
	BEFORE,
	AFTER,
	SIDE_COUNT
};

struct convert_args {
	struct bm_input_args sides[SIDE_COUNT];
	BM_VEC(char *) after_paths;
	const char *after_binary, *after_name;
};

#define FIELD(member) BM_FIELD_KEY(struct convert_args, member)

static const struct argp_option options[] = {
	{ "format", 'f', "FORMAT", 0,
	  "Output format (default: inferred from the extension of OUT, else profile)", 0 },
	{ "plain", FIELD(sides[BEFORE].export.is_plain), nullptr, 0,
	  "With -f propeller, llvm or llvm-extbinary: write only measured counts, as other converters do",
	  0 },
	{ "gcc", OPTION_GCC, "VERSION", 0,
	  "With -f gcov: the GCC version that will read the profile, such as 12 or 14.2 (default: the one that built the binary)",
	  0 },
	{ "output", 'o', "OUT", 0, "Output path; - is standard output", 0 },
	{ nullptr, 0, nullptr, 0, "Before and after, with -f heatmap and -b:", 1 },
	{ "after", OPTION_AFTER, "INPUT", 0, "An input of the second heatmap; may be repeated", 1 },
	{ "after-binary", FIELD(after_binary), "BINARY", 0,
	  "The binary of the second heatmap (default: that of the first)", 1 },
	{ "after-profiled-name", FIELD(after_name), "NAME", 0,
	  "The name or path under which the second binary was profiled", 1 },
	{},
};

static const struct bm_format *parse_format(struct argp_state *state, const char *name)
{
	const struct bm_format *match = bm_format_find(name);
	struct bm_string_builder names = {};

	if (match)
		return match;
	for (const struct bm_format *format = bm_formats; format->name; format++)
		bm_string_append(&names, "%s%s", names.length ? ", " : "", format->name);
	argp_error(state, "unknown format \"%s\"; the formats are %s", name, bm_string_get(&names));
	bm_string_free(&names);
	return nullptr;
}

/* Derives the --after side from the first. --pid and --time refer to the first recording, so they are not
 * copied. */
static void init_after_args(struct argp_state *state, struct convert_args *args)
{
	struct bm_input_args *before = &args->sides[BEFORE], *after = &args->sides[AFTER];
	const struct bm_sample_filter *selection = &before->aggregate.read.filter;

	if (!args->after_paths.count && (args->after_binary || args->after_name))
		argp_error(state, "--after-binary and --after-profiled-name require --after");
	if (args->after_paths.count && (!before->export.format->accepts_after || !before->export.binary_path))
		argp_error(state, "--after requires -f heatmap and -b");
	*after = *before;
	after->paths = args->after_paths.items;
	after->count = args->after_paths.count;
	after->aggregate.read.filter =
		(struct bm_sample_filter){ .event = selection->event, .max_samples = selection->max_samples };
	if (args->after_binary || args->after_name) {
		after->export.binary_path = args->after_binary ?: before->export.binary_path;
		after->export.profiled_name = args->after_name;
		after->export.is_target = false;
	}
}

/* Infers the format from the output's extension. An export format's extension never selects the native
 * format. */
static void infer_format(struct argp_state *state, struct bm_export_options *export)
{
	export->format = bm_formats;

	size_t match_count =
		export->output_path ? bm_format_match_suffix(export->output_path, &export->format) : 0;

	if (match_count > 1)
		argp_error(state, "-o %s: several formats have that extension; choose one with -f",
			   export->output_path);
	else if (!export->format->is_native && !export->binary_path)
		argp_error(state,
			   "-o %s suggests -f %s, which is for one binary; name it with -b, or give -f",
			   export->output_path, export->format->name);
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct convert_args *args = state->input;
	struct bm_export_options *export = &args->sides[BEFORE].export;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->sides[BEFORE];
		return 0;
	case 'f':
		export->format = parse_format(state, text);
		return 0;
	case OPTION_GCC:
		export->gcc_version = bm_parse_gcc_version(text);
		if (!export->gcc_version)
			argp_error(state,
				   "--gcc takes a GCC version of %d or later, such as 12 or 14.2, not \"%s\"",
				   BM_GCC_VERSION_MIN, text);
		return 0;
	case 'o':
		export->output_path = text;
		return 0;
	case OPTION_AFTER:
		if (!bm_vec_push(&args->after_paths, text))
			argp_failure(state, BM_EXIT_FAILED, ENOMEM, "--after");
		return 0;
	case ARGP_KEY_END:
		if (!export->format)
			infer_format(state, export);
		init_after_args(state, args);
		if (!export->output_path)
			argp_error(state, "no output given; use -o");
		else if (export->format->suffixes[1] && !strcmp(export->output_path, "-"))
			argp_error(state, "-f %s writes two files, so -o cannot be -", export->format->name);
		if (export->is_plain && !export->format->accepts_plain)
			argp_error(state, "--plain requires -f propeller, llvm or llvm-extbinary");
		if (export->gcc_version && !export->format->accepts_gcc)
			argp_error(state, "--gcc requires -f gcov");
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static char *add_format_help(int key, const char *text, void *)
{
	struct bm_string_builder help = {};

	if (key != ARGP_KEY_HELP_POST_DOC)
		return (char *)text;
	bm_string_append(&help, "Formats:");
	for (const struct bm_format *format = bm_formats; format->name; format++)
		bm_string_append(&help, "\n  %-18s%s", format->name, format->description);
	bm_string_append(&help, "\n\n%s", text);
	return help.text;
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "INPUT... -o OUT",
	.doc = "Merge recordings, profiles, ring directories and stores, and write them in one format.\v"
	       "Without -b, a single-binary format writes one file per binary into the directory OUT.\n\n"
	       "Example:\n  branchmill convert perf.data -b ./server -f propeller -o server.pb",
	.children = bm_mapping_args_children,
	.help_filter = add_format_help,
};

/* Returns whether out is a data file of the perf recording in directory. */
static bool is_recording_member(const char *directory, const char *out)
{
	const char *name = basename(out);
	char path[PATH_MAX];

	return (!strcmp(name, "data") || !fnmatch("data.[0-9]*", name, 0)) &&
	       snprintf(path, sizeof(path), "%s/%s", directory, name) < (int)sizeof(path) &&
	       bm_path_is_same_file(path, out);
}

/* An input may be replaced only if it is a native profile and the output is an unfiltered native profile.
 * That enables strict mode, because skipping the replaced input would lose its data. */
static int check_output(struct bm_input_args *args, const char *out, struct bm_error *err)
{
	const char *suffix = strrchr(out, '.');
	bool accumulates = args->export.format->is_native && !args->export.binary_path && suffix &&
			   !strcmp(suffix, bm_formats->suffixes[0]);
	bool has_conflict = bm_path_is_same_file(args->export.binary_path, out);

	for (size_t i = 0; i < args->export.profiled_paths.count; i++)
		has_conflict |= bm_path_is_same_file(args->export.profiled_paths.items[i], out);
	for (size_t i = 0; i < args->count; i++) {
		bool is_replaced = bm_path_is_same_file(args->paths[i], out);

		has_conflict |= (is_replaced && !accumulates) || is_recording_member(args->paths[i], out);
		args->aggregate.read.is_strict |= is_replaced;
	}
	return has_conflict ? bm_fail(err, -EEXIST, "%s: the output would replace an input", out) : 0;
}

static int check_outputs(struct bm_input_args *args, struct bm_error *err)
{
	struct bm_export_paths paths;
	int rc = bm_format_get_paths(args->export.format, args->export.output_path, false, &paths, err);

	for (size_t i = 0; !rc && i < paths.count; i++)
		rc = check_output(args, paths.items[i], err);
	return rc;
}

int bm_cli_convert(struct bm_input_args *sides, size_t count, bool is_timed)
{
	struct bm_profile *profiles[SIDE_COUNT] = {};
	struct bm_error err;
	uint64_t start = bm_read_clock(CLOCK_MONOTONIC);
	int rc = 0;

	for (size_t i = 0; !rc && i < count; i++) {
		sides[i].aggregate.read.logger = sides[i].export.logger = &bm_cli_warning_logger;
		sides[i].export.info_logger = &bm_cli_note_logger;
		rc = check_outputs(&sides[i], &err);
	}
	for (size_t i = 0; !rc && i < count; i++)
		rc = bm_input_args_read(&sides[i], &profiles[i], &err);

	uint64_t read_end = bm_read_clock(CLOCK_MONOTONIC);

	/* Standard output may be the same terminal. */
	if (!rc && strcmp(sides->export.output_path, "-") != 0)
		bm_cli_progress_start("converting", nullptr);
	if (!rc && count == SIDE_COUNT)
		rc = bm_export_comparison(profiles[BEFORE], &sides[BEFORE].export, profiles[AFTER],
					  &sides[AFTER].export, &err);
	else if (!rc)
		rc = bm_export_profile(*profiles, &sides->export, &err);
	bm_cli_progress_stop();
	for (size_t i = 0; !rc && i < count; i++)
		bm_cli_print_summary(profiles[i]);
	if (!rc && is_timed)
		bm_cli_log("reading took %.3f s, converting %.3f s", (double)(read_end - start) / BM_SECOND,
			   (double)(bm_read_clock(CLOCK_MONOTONIC) - read_end) / BM_SECOND);
	for (size_t i = 0; i < count; i++)
		bm_profile_free(profiles[i]);
	return rc ? bm_cli_report_error(&err) : 0;
}

int bm_run_convert(int argc, char **argv)
{
	struct convert_args args = {};

	argp_parse(&parser, argc, argv, 0, nullptr, &args);

	int status = bm_cli_convert(args.sides, args.after_paths.count ? SIDE_COUNT : 1, false);

	bm_vec_free(&args.after_paths);
	return status;
}
