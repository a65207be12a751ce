/* optimize.c: the `optimize` command, which converts profiles for a binary and runs BOLT on it. */
#include "cli/cli.h"
#include "cli/input_args.h"
#include "cli/progress_line.h"
#include "common/atomic_file.h"
#include "exporter/optimize/bolt_options.h"
#include "exporter/optimize/optimizer.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct optimize_args {
	struct bm_input_args input;
	struct bm_optimizer_options optimizer;
	bool replaces_profiled;
};

#define FIELD(member) BM_FIELD_KEY(struct optimize_args, member)

static const struct argp_option options[] = {
	{ "output", 'o', "OUT", 0, "Path of the optimized binary", 0 },
	{ "bolt", FIELD(optimizer.bolt_name), "PROGRAM", 0,
	  "The llvm-bolt to run (default: llvm-bolt in PATH, else the newest llvm-bolt-VERSION)", 0 },
	{ "replace-profiled", FIELD(replaces_profiled), nullptr, 0,
	  "Allow OUT to be a build that was profiled, whose profiles are unusable without a copy of it", 0 },
	{ "verbose", 'v', nullptr, 0, "Print the command line and all messages of llvm-bolt", 0 },
	{},
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct optimize_args *args = state->input;
	const char *reserved_option;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->input;
		return 0;
	case 'o':
		args->optimizer.output_path = text;
		return 0;
	case 'v':
		args->optimizer.verbose_logger = &bm_cli_note_logger;
		return 0;
	case ARGP_KEY_ARG:
		if (args->optimizer.binary_path)
			return ARGP_ERR_UNKNOWN;
		args->optimizer.binary_path = args->input.export.binary_path = text;
		return 0;
	case ARGP_KEY_NO_ARGS:
		argp_error(state, "no BINARY given");
		return 0;
	case ARGP_KEY_END:
		if (!args->optimizer.output_path)
			argp_error(state, "no output given; use -o");
		reserved_option = bm_bolt_find_reserved_option(args->optimizer.bolt_options);
		if (reserved_option)
			argp_error(
				state,
				"the BOLT option %s would change BOLT's profile, output or log; give branchmill's options before --",
				reserved_option);
		return 0;
	default:
		return bm_cli_store_field(options, key, text, state);
	}
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "BINARY INPUT... -o OUT [-- BOLT_OPTION...]",
	.doc = "Optimize the code layout of BINARY with llvm-bolt, from recordings, profiles, ring directories and stores.\v"
	       "Link BINARY with -Wl,--emit-relocs, and do not strip it. The inputs may come from other builds of the "
	       "program, optimized or not; -b names each build that ran. A BOLT_OPTION replaces the default of the "
	       "same name.\n\n"
	       "Examples:\n  branchmill optimize ./server server.bmprof -o server.opt\n"
	       "  branchmill optimize ./server week.bmprof -b deployed/server -o server.opt -- -icf=safe",
	.children = bm_input_args_children,
};

static int report_profiled_output(const char *path, struct bm_error *err)
{
	return bm_fail(
		err, -EEXIST,
		"%s: the output would replace a build that was profiled, and its profiles are unusable without it; choose another -o, or pass --replace-profiled",
		path);
}

/* Opens the file that the output will replace as previous, which stays zeroed if there is none. Fails if
 * that file must not be replaced. */
static int open_previous_output(const struct optimize_args *args, struct bm_elf *previous,
				struct bm_error *err)
{
	const struct bm_export_options *export = &args->input.export;
	const char *path = args->optimizer.output_path;
	struct stat status;

	if (stat(path, &status) || !status.st_size)
		return 0;
	if (bm_path_is_same_file(export->binary_path, path))
		return bm_fail(
			err, -EEXIST,
			"%s: the output would replace BINARY, and BOLT cannot optimize its own output again; choose another -o",
			path);
	for (size_t i = 0; !args->replaces_profiled && i < export->profiled_paths.count; i++)
		if (bm_path_is_same_file(export->profiled_paths.items[i], path))
			return report_profiled_output(path, err);

	/* This protects every input, including the files in a store or another input directory. */
	int rc = bm_elf_open_debug(previous, path, err);

	if (rc)
		bm_error_set(err, "%s; the output may replace only a binary, so choose another -o",
			     err->message);
	return rc;
}

/* Fails if profile has counts of previous, unless BINARY or a -b file is a copy of it. */
static int check_previous_output(const struct bm_export_options *export, const struct bm_elf *previous,
				 const struct bm_profile *profile, struct bm_error *err)
{
	uint64_t code_id = bm_elf_compute_code_id(previous);
	bm_binary_stats_vec all_stats = {};
	bool is_needed = false;
	int rc = bm_binary_stats_collect(profile, &all_stats, err);

	bm_vec_each(stats, &all_stats)
		is_needed |= bm_build_id_equals(&stats->binary->build_id, &previous->build_id) ||
			     (code_id && stats->binary->code_id == code_id);
	bm_vec_free(&all_stats);
	for (size_t i = 0; !rc && is_needed && i <= export->profiled_paths.count; i++) {
		struct bm_elf copy;

		rc = bm_elf_open(&copy, i ? export->profiled_paths.items[i - 1] : export->binary_path, err);
		is_needed = !rc && bm_elf_compute_code_id(&copy) != code_id;
		bm_elf_close(&copy);
	}
	return !rc && is_needed ? report_profiled_output(previous->path, err) : rc;
}

/* Reads the inputs, and writes the fdata of BINARY to the unlinked file fd. */
static int write_fdata(struct optimize_args *args, int fd, struct bm_error *err)
{
	struct bm_fd_path path = bm_get_fd_path(fd);
	struct bm_profile *profile = nullptr;
	struct bm_elf previous = {};
	int rc = open_previous_output(args, &previous, err);

	rc = rc ?: bm_input_args_read(&args->input, &profile, err);
	if (!rc && previous.elf && !args->replaces_profiled)
		rc = check_previous_output(&args->input.export, &previous, profile, err);
	bm_elf_close(&previous);
	if (!rc) {
		struct bm_export_options export = args->input.export;

		export.format = bm_format_find("bolt-fdata");
		export.output_path = path.text;
		export.info_logger = args->optimizer.verbose_logger;
		bm_cli_progress_start("converting", nullptr);
		rc = bm_export_profile(profile, &export, err);
		bm_cli_progress_stop();
	}
	if (!rc)
		bm_cli_print_summary(profile);
	bm_profile_free(profile);
	return rc;
}

static void print_summary(const struct bm_optimizer *optimizer)
{
	const struct bm_bolt_log *log = &optimizer->log;
	char id_text[BM_BUILD_ID_TEXT_SIZE];

	bm_cli_log("BOLT %" PRIu64 " applied the profile to %" PRIu64 " of %" PRIu64
		   " functions, and reordered the blocks of %" PRIu64,
		   optimizer->bolt.version, log->profiled_count - log->stale_count, log->function_count,
		   log->reordered_count);
	if (log->diagnostic_count && !optimizer->options->verbose_logger)
		bm_cli_log("--verbose prints BOLT's diagnostics (lines: %" PRIu64 ")", log->diagnostic_count);
	bm_cli_log("wrote %s%s%s", optimizer->options->output_path,
		   optimizer->output_id.size ? ", build ID " : "",
		   bm_build_id_format(&optimizer->output_id, id_text));
}

static int optimize_binary(struct optimize_args *args, struct bm_optimizer *optimizer, struct bm_error *err)
{
	int profile_fd = memfd_create("fdata", MFD_CLOEXEC);

	if (profile_fd < 0)
		return bm_fail_errno(err, "cannot create a temporary file");

	int rc = write_fdata(args, profile_fd, err);

	if (!rc) {
		/* Until here there is nothing to clean up, so a signal terminates the process at once. */
		const atomic_bool *stop_requested = bm_cli_catch_signals();

		bm_cli_progress_start("running BOLT", nullptr);
		rc = bm_optimizer_run(optimizer, profile_fd, stop_requested, err);
		bm_cli_progress_stop();
	}
	close(profile_fd);
	return rc;
}

int bm_run_optimize(int argc, char **argv)
{
	struct optimize_args args = { .input.export.is_target = true,
				      .optimizer.logger = &bm_cli_warning_logger };
	struct bm_optimizer optimizer;
	struct bm_error err;
	int own_count = 1;

	while (own_count < argc && strcmp(argv[own_count], "--") != 0)
		own_count++;
	args.optimizer.bolt_options = (const char *const *)argv + MIN(own_count + 1, argc);
	argp_parse(&parser, own_count, argv, 0, nullptr, &args);
	/* An inherited SIG_IGN would discard the exit status of llvm-bolt. */
	signal(SIGCHLD, SIG_DFL);

	int rc = bm_optimizer_open(&optimizer, &args.optimizer, &err);

	rc = rc ?: optimize_binary(&args, &optimizer, &err);
	if (!rc)
		print_summary(&optimizer);
	bm_optimizer_close(&optimizer);
	bm_vec_free(&args.input.aggregate.read.filter.pids);

	int status = rc ? bm_cli_report_error(&err) : 0;

	if (rc == -EINTR) {
		signal(bm_cli_get_stop_signal(), SIG_DFL);
		raise(bm_cli_get_stop_signal());
	}
	return status;
}
