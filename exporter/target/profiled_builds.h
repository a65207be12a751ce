/* profiled_builds.h: finds the builds of the target's program in a profile, and their files. */
#pragma once
#include "exporter/target/export_options.h"

struct bm_profiled_build {
	struct bm_elf file;	     /* zeroed if it is the target or was not found */
	bm_binary_stats_vec matches; /* never empty */
	bool is_target;		     /* It is the target itself. */
	bool is_explicit;	     /* options name its file. */
	char *error;		     /* owned; why its file was not found, or NULL */
};

typedef BM_VEC(struct bm_profiled_build) bm_profiled_builds;

/* Fills the empty builds with those of options->profiled_paths, with the target if it was profiled, and with
 * the binaries whose file names differ from the target's only in a version or an extension. If there are
 * none, takes the binaries that define most of the target's functions. The caller calls
 * bm_profiled_builds_free(), also after a failure. Returns 0 or -errno (-ENOENT: there is no build). */
[[nodiscard]] int bm_profiled_builds_find(bm_profiled_builds *builds, const struct bm_profile *profile,
					  const struct bm_elf *target,
					  const struct bm_export_options *options, struct bm_error *err);
/* Frees builds and leaves it empty. */
void bm_profiled_builds_free(bm_profiled_builds *builds);
