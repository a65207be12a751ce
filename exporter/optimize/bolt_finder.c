#include "exporter/optimize/bolt_finder.h"

#include "common/error.h"
#include "common/util.h"
#include "exporter/optimize/bolt_log.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define PLAIN_NAME "llvm-bolt"
#define VERSIONED_PREFIX PLAIN_NAME "-"
#define REMEDY "install BOLT 19 or later (the package bolt-22 on Debian), or name it with --bolt"

/* Returns N if name is llvm-bolt-N, else 0. */
static uint64_t parse_version_suffix(const char *name)
{
	if (!bm_starts_with(name, VERSIONED_PREFIX))
		return 0;
	name += strlen(VERSIONED_PREFIX);
	return name[strspn(name, "0123456789")] ? 0 : strtoull(name, nullptr, 10);
}

/* Sets plain->path unless it is set, and replaces *versioned if directory has a higher version. */
static void search_directory(const char *directory, struct bm_bolt_program *plain,
			     struct bm_bolt_program *versioned)
{
	DIR *stream = opendir(directory);

	if (!stream)
		return;
	for (const struct dirent *entry; (entry = readdir(stream));) {
		uint64_t version = parse_version_suffix(entry->d_name);
		struct bm_bolt_program *program = version ? versioned : plain;
		bool is_preferred = version ? version > versioned->version
					    : !*plain->path && !strcmp(entry->d_name, PLAIN_NAME);

		if (is_preferred && !faccessat(dirfd(stream), entry->d_name, X_OK, 0)) {
			snprintf(program->path, sizeof(program->path), "%s/%s", directory, entry->d_name);
			program->version = version;
		}
	}
	closedir(stream);
}

static int read_version(struct bm_bolt_program *program, struct bm_error *err)
{
	struct bm_bolt_log log = {};
	const struct bm_subprocess process = {
		.argv = (const char *[]){ program->path, "--version", nullptr },
		.output_logger = &(struct bm_logger){ bm_bolt_log_add_line, &log }
	};
	int rc = bm_subprocess_run(&process, err);

	program->version = log.version;
	if (!rc && !log.version)
		rc = bm_fail(err, -ENOTSUP, "%s: --version printed no LLVM version", program->path);
	if (rc) {
		bm_error_set(err, "%s; " REMEDY, err->message);
		bm_bolt_log_append_diagnostics(&log, err);
	}
	return rc;
}

static int search_path(struct bm_bolt_program *program, struct bm_error *err)
{
	struct bm_bolt_program versioned = {};
	char *path_list = strdup(getenv("PATH") ?: "/bin:/usr/bin"), *remaining = path_list;

	if (!path_list)
		return bm_fail_memory(err);
	for (const char *directory; (directory = strsep(&remaining, ":"));)
		search_directory(*directory ? directory : ".", program, &versioned);
	free(path_list);
	if (!*program->path && !versioned.version)
		return bm_fail(err, -ENOENT, "neither llvm-bolt nor llvm-bolt-VERSION is in PATH; " REMEDY);
	if (*program->path) {
		int rc = read_version(program, err);

		if (rc || program->version >= MIN(versioned.version, BM_BOLT_VERSION_BAT))
			return rc;
	}
	*program = versioned;
	return read_version(program, err);
}

int bm_bolt_find_program(struct bm_bolt_program *program, const char *name, struct bm_error *err)
{
	*program = (struct bm_bolt_program){};
	if (name)
		snprintf(program->path, sizeof(program->path), "%s", name);

	int rc = name ? read_version(program, err) : search_path(program, err);

	if (!rc && program->version < BM_BOLT_VERSION_MIN)
		return bm_fail(err, -ENOTSUP, "%s: BOLT %" PRIu64 " is unsupported; " REMEDY, program->path,
			       program->version);
	return rc;
}
