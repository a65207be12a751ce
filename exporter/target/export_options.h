/* export_options.h: the options of an export or a report, and the objects that they configure. */
#pragma once
#include "exporter/lookup/binary_finder.h"
#include "exporter/profile/format.h"

constexpr int BM_PROFILED_PATHS_MAX = 256;

struct bm_export_options {
	const struct bm_format *format;
	const char *output_path;   /* a file or "-"; a directory for a per-binary format without -b */
	const char *binary_path;   /* the binary that the output describes; may be NULL */
	const char *profiled_name; /* may be NULL */
	bool is_target;		   /* Map the counts of other builds to binary_path. */
	/* With is_target, the files of the builds that ran. If there are none, they are searched for. */
	struct {
		const char *items[BM_PROFILED_PATHS_MAX];
		size_t count;
	} profiled_paths;
	struct bm_roots roots;
	bool is_plain, uses_ip_samples;	    /* see struct bm_binary_profile */
	unsigned gcc_version, gcov_version; /* see struct bm_binary_profile */
	bool allows_other_build;	    /* Match the binary by name if its build ID was not profiled. */
	unsigned threads;
	const struct bm_logger *logger, *info_logger;
};

/* Fails with -ENOTDIR unless each of roots is a directory. */
[[nodiscard]] int bm_export_check_roots(const struct bm_roots *roots, struct bm_error *err);

/* Returns a binary finder configured from options. The caller frees its debuginfod client. */
struct bm_binary_finder bm_export_make_finder(const struct bm_export_options *options);
/* Returns an unbound binary profile of file, configured from options. The caller must set its tables. */
struct bm_binary_profile bm_export_make_profile(const struct bm_profile *profile, const struct bm_elf *file,
						const struct bm_export_options *options);

/* Binds binary, whose tables must be set, to matches, checks it against the code and infers missing counts.
 * Every export and report uses this. The caller calls bm_binary_profile_free() after success. Returns 0 or
 * -errno (-ESTALE: wrong binary). */
[[nodiscard]] int bm_export_bind_profile(struct bm_binary_profile *binary, const bm_binary_stats_vec *matches,
					 struct bm_error *err);
