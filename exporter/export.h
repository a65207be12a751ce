/* export.h: writes a profile in any format. Output files are replaced atomically. */
#pragma once
#include "exporter/target/export_target.h"

/* Writes profile in options->format to the output path. If the format is per-binary and options specify no
 * binary, the output is a directory with the files of each binary that is found. Returns 0 or -errno. */
[[nodiscard]] int bm_export_profile(const struct bm_profile *profile, const struct bm_export_options *options,
				    struct bm_error *err);

/* Writes profile to out, which has a stream for each file of the format; the caller checks the streams for
 * errors. With options->is_target, maps profile to the binary of options. Otherwise profile must have only
 * one binary, whose file is searched for. Returns 0 or -errno (-ENOENT: no file of a profiled binary was
 * found; -ESTALE: wrong binary). */
[[nodiscard]] int bm_export_single_binary(const struct bm_profile *profile,
					  const struct bm_export_options *options, FILE *const *out,
					  struct bm_error *err);

/* Writes the heatmaps of two binaries to one HTML page at the output path of before. Both before and after
 * must specify a binary. Returns 0 or -errno. */
[[nodiscard]] int bm_export_comparison(const struct bm_profile *before_profile,
				       const struct bm_export_options *before,
				       const struct bm_profile *after_profile,
				       const struct bm_export_options *after, struct bm_error *err);
