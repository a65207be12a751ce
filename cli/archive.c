/* archive.c: the archive command, which keeps binaries and debug files beside a store or in a bucket. */
#include "aggregator/archive/entry_path.h"
#include "aggregator/archive/writer.h"
#include "cli/cli.h"
#include "cli/input_args.h"
#include "cli/s3_args.h"
#include "common/atomic_file.h"
#include "common/escape.h"
#include "common/profile/identity.h"
#include "exporter/lookup/archive_contents.h"

#include <inttypes.h>
#include <xxhash.h>

static constexpr int OPTION_ROOT = 0x100;

struct archive_args {
	const char *location;
	char **paths;
	size_t count;
	struct bm_roots roots;
	struct bm_s3_options s3;
};

struct archive_run {
	struct bm_archive_writer writer;
	struct bm_hash_map stored_paths; /* hashes of the entries that this command has stored */
	bool has_write_failed;
};

static const struct argp_option options[] = {
	{ "root", OPTION_ROOT, "DIR", 0, "Look for debug files under DIR first; may be repeated", 0 },
	{},
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct archive_args *args = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &args->s3;
		return 0;
	case OPTION_ROOT:
		bm_cli_add_root(state, &args->roots, text);
		return 0;
	case ARGP_KEY_ARGS:
		args->location = state->argv[state->next];
		args->paths = state->argv + state->next + 1;
		args->count = (size_t)(state->argc - state->next - 1);
		return 0;
	case ARGP_KEY_END:
		if (!args->count || !*args->location || !strcmp(args->location, "-"))
			argp_error(state,
				   "a store or s3://BUCKET/PREFIX, and at least one BINARY, are required");
		return 0;
	default:
		return ARGP_ERR_UNKNOWN;
	}
}

static const struct argp parser = {
	.options = options,
	.parser = parse_option,
	.args_doc = "STORE BINARY...\ns3://BUCKET/PREFIX BINARY...",
	.doc = "Keep binaries and their debug files beside a store or in a bucket, where the other commands find "
	       "them by build ID and code ID. A debug file can also be named directly.\v"
	       "Each stored file is printed with its kind, ID, size and path. A binary's ID is the value of "
	       "target= over HTTP. branchmill never deletes archived files.\n\n"
	       "Example:\n  branchmill archive /var/lib/branchmill ./app\n"
	       "  branchmill convert /var/lib/branchmill --since 7d --target next/app -f llvm -o app.prof",
	.children = bm_s3_args_children,
};

static void print_entry(const struct bm_archive_source *source)
{
	const struct bm_archive_key *key = &source->entry.key;
	struct bm_identity identity = { key->build_id, key->kind == BM_ARCHIVE_DEBUG ? 0 : key->variant };
	char id[BM_IDENTITY_TEXT_SIZE];

	printf("%s %s %" PRIu64 " ", bm_archive_kind_names[key->kind], bm_identity_format(&identity, id),
	       source->entry.size);
	bm_write_escaped(stdout, source->path);
	putchar('\n');
	fflush(stdout);
}

static int store_file(void *context, const struct bm_elf *file, const struct bm_archive_entry *entry,
		      struct bm_error *err)
{
	struct archive_run *run = context;
	struct bm_archive_source source = { file->path, file->fd, *entry };
	char path[BM_ARCHIVE_PATH_SIZE];
	int rc = bm_archive_hash_source(&source, err);

	bm_archive_format_path(&source.entry, path);

	uint64_t path_hash = XXH3_64bits(path, strlen(path));

	if (rc || bm_hash_map_get(&run->stored_paths, path_hash))
		return rc;
	rc = bm_archive_add_file(&run->writer, &source, err);
	run->has_write_failed = rc && rc != -ESTALE;
	if (rc)
		return rc;
	print_entry(&source);
	return bm_hash_map_put(&run->stored_paths, path_hash, 1) ? 0 : bm_fail_memory(err);
}

int bm_run_archive(int argc, char **argv)
{
	struct archive_args args = {};
	struct archive_run run = {};
	struct bm_error err;
	int status = 0;

	argp_parse(&parser, argc, argv, 0, nullptr, &args);
	if (bm_export_check_roots(&args.roots, &err) ||
	    bm_archive_writer_open(&run.writer, args.location, &args.s3, &bm_cli_note_logger, &err))
		return bm_cli_report_error(&err);
	/* An unusable file does not affect the others, but a failed write would recur. */
	for (size_t i = 0; i < args.count && !run.has_write_failed; i++)
		if (bm_archive_visit_files(args.paths[i], &args.roots, &bm_cli_warning_logger, store_file,
					   &run, &err))
			status = bm_cli_report_error(&err);
	if (!bm_flush_stream(stdout)) {
		bm_error_set_errno(&err, "standard output: cannot write");
		status = bm_cli_report_error(&err);
	}
	bm_archive_writer_close(&run.writer);
	bm_hash_map_free(&run.stored_paths);
	return status;
}
