/* mapped_profile.h: sums the profiled builds of a program into one profile of the target. */
#pragma once
#include "exporter/mapping/mapping.h"
#include "exporter/target/export_options.h"

struct bm_mapped_build {
	const struct bm_binary *binary; /* in the input profile */
	struct bm_mapping_result result;
	char *error; /* owned; why none of its counts were mapped, or NULL */
};

struct bm_mapped_profile {
	struct bm_profile *profile; /* owned; NULL if the target is the only build, which needs no mapping */
	BM_VEC(struct bm_mapped_build) builds;
	/* The sum over the builds with branches or, if there are none, over all. */
	struct bm_match_counts counts;
	bool uses_samples;
};

/* Maps the builds of profile that options select to target, and logs the share that was matched. Fills the
 * empty matches with the target's binaries: in mapped->profile or, if that is NULL, in profile. The caller
 * frees mapped and matches, also after a failure. Returns 0 or -errno (-ESTALE: target is another program;
 * -ENOENT: no file of a profiled build was found). */
[[nodiscard]] int bm_mapped_profile_create(struct bm_mapped_profile *mapped, const struct bm_profile *profile,
					   const struct bm_elf *target,
					   const struct bm_export_options *options,
					   bm_binary_stats_vec *matches, struct bm_error *err);
/* Frees and zeroes mapped. Accepts a zeroed one. */
void bm_mapped_profile_free(struct bm_mapped_profile *mapped);
