/* mapping.h: maps the counts of profiled builds to another build of the same program, the target. */
#pragma once
#include "exporter/mapping/build.h"
#include "exporter/profile/binary_profile.h"

struct bm_unmatched_function {
	char *name; /* owned; mangled, or an address if it has no symbol */
	double unmatched_count;
	bool is_paired;
};

/* The outcome for one profiled build. */
struct bm_mapping_result {
	struct bm_match_counts counts;
	bool uses_samples;				/* The counts are IP samples. */
	BM_VEC(struct bm_unmatched_function) functions; /* those with unmatched counts */
};

/* Frees and zeroes result. */
void bm_mapping_result_free(struct bm_mapping_result *result);

/* The target and its growing profile. It must not be moved. */
struct bm_build_mapping {
	struct bm_profile *profile; /* owned; has one binary, the target */
	bm_binary_stats_vec matches;
	struct bm_binary_profile binary;
	bm_functions functions;
	struct bm_build build;
};

/* Prepares to map to file, which must outlive mapping. The caller calls bm_mapping_close(). On failure
 * returns -errno (-ENODATA: unsupported architecture or file type) and leaves mapping zeroed. */
[[nodiscard]] int bm_mapping_open(struct bm_build_mapping *mapping, const struct bm_elf *file,
				  unsigned threads, struct bm_error *err);
/* Frees and zeroes mapping, including its profile unless the caller has set that to NULL. */
void bm_mapping_close(struct bm_build_mapping *mapping);

/* Maps the counts of the bound binary profiled, adds them to mapping->profile, and fills the zeroed result,
 * which the caller frees in any case. The outcome does not depend on the number of threads. Returns 0 or
 * -errno. -ESTALE means that profiled is another program or does not match its file; nothing was then added.
 */
[[nodiscard]] int bm_mapping_add(struct bm_build_mapping *mapping, const struct bm_binary_profile *profiled,
				 struct bm_mapping_result *result, struct bm_error *err);
