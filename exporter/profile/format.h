/* format.h: the table of export formats, their output files and their writers. */
#pragma once
#include "exporter/profile/binary_profile.h"

#include <limits.h>
#include <stdio.h>

/* Writes profile to out, which has one stream for each file of the format. The caller checks the streams for
 * write errors. Returns 0 or -errno; -ENODATA if profile has no counts that the format can represent. */
typedef int bm_format_writer(const struct bm_binary_profile *profile, FILE *const *out, struct bm_error *err);

bm_format_writer bm_propeller_write, bm_propeller_layout_write, bm_symbol_order_write, bm_bolt_preagg_write,
	bm_bolt_fdata_write, bm_bolt_yaml_write;
bm_format_writer bm_gcov_write, bm_llvm_write, bm_llvm_extbinary_write, bm_llvm_unsymbolized_write,
	bm_autofdo_text_write;
bm_format_writer bm_pprof_write, bm_heatmap_write, bm_sections_csv_write;

/* Writes one HTML page to out with a heatmap for each of binaries. count is 1, or 2 for a before/after
 * comparison. Returns 0 or -errno. */
[[nodiscard]] int bm_heatmap_write_all(const struct bm_binary_profile *const *binaries, size_t count,
				       FILE *out, struct bm_error *err);

constexpr int BM_FORMAT_FILES_MAX = 2; /* Maximum number of output files of a format. */
constexpr int BM_GCC_VERSION_MIN = 5;  /* Oldest GCC major version that reads AutoFDO profiles. */
constexpr int BM_GCOV_VERSION_MAX = 3; /* Newest supported gcov file version. */

/* How a format handles a binary that BOLT has already optimized. BAT is BOLT's address translation table. */
enum bm_bolt_policy {
	BM_BOLT_WARN_DEBUG_INFO, /* Warn that the debug information may be stale. */
	BM_BOLT_ACCEPT,
	BM_BOLT_REJECT, /* Fail, because the block map is stale. */
	BM_BOLT_WARN_WITHOUT_BAT,
	BM_BOLT_REJECT_WITHOUT_BAT,
};

struct bm_format {
	const char *name, *description;
	/* File name suffixes. A single-file format appends its suffix only in an output directory. */
	const char *suffixes[BM_FORMAT_FILES_MAX];
	bm_format_writer *write; /* NULL if is_native. */
	enum bm_bolt_policy bolt_policy;
	bool is_native;	       /* The .bmprof format, which can hold any number of binaries. */
	bool is_visualization; /* A visualization, not an optimizer input: profile quality is not checked. */
	bool needs_dwarf;
	bool uses_contexts; /* Without it, reading a recording skips its call stacks. */
	bool accepts_gcc;   /* --gcc applies. */
	bool accepts_plain; /* --plain applies. */
	bool accepts_after; /* --after applies. */
};

/* The first entry is the native format, the default. An entry with a NULL name terminates the table. */
extern const struct bm_format bm_formats[];

/* Returns the format with this name, ignoring case, or NULL. */
const struct bm_format *bm_format_find(const char *name);

/* Returns the number of formats whose first suffix has the extension of path, ignoring case. Sets *format to
 * the last match, if there is one. */
size_t bm_format_match_suffix(const char *path, const struct bm_format **format);

/* The output files of one export. */
struct bm_export_paths {
	char items[BM_FORMAT_FILES_MAX][PATH_MAX];
	size_t count;
};

/* Derives paths from stem. Appends the suffixes of format if it has several files or if in_directory is set.
 * Returns 0 or -ENAMETOOLONG. */
[[nodiscard]] int bm_format_get_paths(const struct bm_format *format, const char *stem, bool in_directory,
				      struct bm_export_paths *paths, struct bm_error *err);

/* Returns the major version of a GCC version string such as "14.2", or 0 if text is malformed or the version
 * is unsupported. */
unsigned bm_parse_gcc_version(const char *text);
