/* export_target.h: resolves export options to a binary profile that is bound to its ELF file. */
#pragma once
#include "exporter/target/mapped_profile.h"

/* If file is an output of BOLT, applies options->format->bolt_policy: logs a warning, or fails with
 * -ENODATA. */
[[nodiscard]] int bm_export_check_bolt_output(const struct bm_elf *file,
					      const struct bm_export_options *options, struct bm_error *err);

/* A bound binary profile and the objects that it points to. It must not be moved. */
struct bm_export_target {
	struct bm_elf file;
	struct bm_mapped_profile mapped; /* zeroed unless options have is_target */
	bm_binary_stats_vec matches;
	struct bm_binary_profile binary_profile;
};

/* Opens the binary that options specify, attaches its debug files and binds its part of profile or, with
 * options->is_target, the counts that are mapped to it. The caller
 * calls bm_export_target_close(). On failure returns -errno and leaves target zeroed. */
[[nodiscard]] int bm_export_target_open(struct bm_export_target *target, const struct bm_profile *profile,
					const struct bm_export_options *options, struct bm_error *err);
/* Searches for the file of the only binary in profile, and binds it. The caller calls
 * bm_export_target_close(). On failure returns -errno (-ENOENT: the file was not found) and leaves target
 * zeroed. */
[[nodiscard]] int bm_export_target_find(struct bm_export_target *target, const struct bm_profile *profile,
					const struct bm_export_options *options, struct bm_error *err);
/* Frees and zeroes target. Accepts a zeroed target. */
void bm_export_target_close(struct bm_export_target *target);

/* Fills the empty matches with the binaries of profile that have counts. If options specify a binary, opens
 * it as file and selects only the binaries that match it; otherwise zeroes file. The caller frees both. On
 * failure returns -errno and leaves both zeroed. */
[[nodiscard]] int bm_export_select_binaries(const struct bm_profile *profile,
					    const struct bm_export_options *options, struct bm_elf *file,
					    bm_binary_stats_vec *matches, struct bm_error *err);
