#include "cli/cli.h"
#include "common/util.h"

#include <errno.h>
#include <stdio.h>

#if BM_HAS_COLLECTOR
#define COLLECTOR_COMMAND(command) command
#else
#define COLLECTOR_COMMAND(command) report_missing_collector

static int report_missing_collector(int, char **argv)
{
	bm_cli_log("`%s` needs the collector, and this program was built with -DBM_COLLECTOR=OFF", argv[0]);
	return BM_EXIT_FAILED;
}
#endif

static const struct {
	const char *name, *summary;
	int (*run)(int argc, char **argv);
	bool runs_by_symlink; /* Also runs if argv[0] has this name, to replace the original tool. */
} commands[] = {
	{ "record", "profile a command, processes, a cgroup or the host",
	  .run = COLLECTOR_COMMAND(bm_run_record) },
	{ "optimize", "optimize a binary with BOLT, from recordings and profiles", .run = bm_run_optimize },
	{ "convert", "merge recordings and profiles, and export them for an optimizer",
	  .run = bm_run_convert },
	{ "report", "summarize recordings and profiles", .run = bm_run_report },
	{ "diff", "compare two profiles, and list the functions that changed most", .run = bm_run_diff },
	{ "collect", "stream samples into a ring directory", .run = COLLECTOR_COMMAND(bm_run_collect) },
	{ "serve", "aggregate collectors' samples into a store, and serve its profiles",
	  .run = bm_run_serve },
	{ "archive", "keep binaries and debug files beside a store or in a bucket", .run = bm_run_archive },
	{ "doctor", "check this machine's support for recording", .run = COLLECTOR_COMMAND(bm_run_doctor) },
	{ "perf2bolt", "convert for BOLT, with the flags of LLVM's perf2bolt", .run = bm_run_perf2bolt,
	  .runs_by_symlink = true },
	{ "create_gcov", "convert for GCC, with the flags of AutoFDO's create_gcov",
	  .run = bm_run_create_gcov, .runs_by_symlink = true },
};

static void print_usage(FILE *out)
{
	fputs("Usage: branchmill COMMAND [OPTION...]\nProfiles for code-layout optimizers.\n\n", out);
	for (size_t i = 0; i < BM_COUNT(commands); i++)
		fprintf(out, "  %-13s%s\n", commands[i].name, commands[i].summary);
	fputs("\n`branchmill COMMAND --help` describes a command; `--version` prints the version.\n\n"
	      "Example:\n"
	      "  branchmill record -o app.bmprof -- ./app\n"
	      "  branchmill report app.bmprof -b ./app\n"
	      "  branchmill optimize ./app app.bmprof -o app.opt\n",
	      out);
}

int main(int argc, char **argv)
{
	const char *first_argument = argc > 1 ? argv[1] : "";

	argp_err_exit_status = BM_EXIT_USAGE;
	for (size_t i = 0; i < BM_COUNT(commands); i++)
		if (commands[i].runs_by_symlink && !strcmp(program_invocation_short_name, commands[i].name))
			return commands[i].run(argc, argv);
	for (size_t i = 0; i < BM_COUNT(commands); i++) {
		if (!strcmp(first_argument, commands[i].name)) {
			static char name[32];

			snprintf(name, sizeof(name), "branchmill %s", commands[i].name);
			argv[1] = name;
			return commands[i].run(argc - 1, argv + 1);
		}
	}
	if (!strcmp(first_argument, "--version"))
		return puts("branchmill " BM_VERSION) < 0;
	if (!strcmp(first_argument, "--help") || !strcmp(first_argument, "-h") ||
	    !strcmp(first_argument, "help")) {
		print_usage(stdout);
		return 0;
	}
	if (argc > 1)
		bm_cli_log("unknown command \"%s\"", first_argument);
	print_usage(stderr);
	return BM_EXIT_USAGE;
}
