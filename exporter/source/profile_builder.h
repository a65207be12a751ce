/* profile_builder.h: builds a source profile from the counts and the debug information of a binary. */
#pragma once
#include "exporter/source/source_profile.h"

#define BM_SOURCE_NO_FILES UINT32_MAX

/* Returns the encoding of the discriminators of file. Probes take precedence. */
enum bm_source_encoding bm_source_detect_encoding(const struct bm_elf *file);
/* Returns whether file was built with flow-sensitive discriminators. */
bool bm_source_is_flow_sensitive(const struct bm_elf *file);

/* Builds the source profile of binary, which must have no pseudo probes. File names are slow to look up, so
 * names get them only in units built by GCC min_file_gcc or later; 0 selects every unit and
 * BM_SOURCE_NO_FILES none. Fails with -ENODATA, naming the cause, if the profile would have no counts. On
 * failure profile is empty. */
int bm_source_build(const struct bm_binary_profile *binary, enum bm_source_dialect dialect,
		    unsigned min_file_gcc, struct bm_source_profile *profile, struct bm_error *err);

/* Finds the instance and location of each byte of the functions in ranges, which are sorted, disjoint and in
 * the view range, with an exclusive end. Initializes profile, which the caller frees, with names, instances
 * without counts, entries and positions. In a row of positions, line is the ID of the instance, count the
 * location, and extra the duplication factor. Fails like bm_source_build(). */
[[nodiscard]] int bm_source_map_code(const struct bm_binary_profile *binary, const bm_functions *functions,
				     const struct bm_rows *ranges, struct bm_source_profile *profile,
				     struct bm_error *err);

/* Finds the source lines of the code in steps, which is as from bm_address_counts_build_steps() and has a
 * nonzero count. Initializes positions, which the caller frees, with sorted rows in the view position. line
 * is a hash of the identifier of the innermost inlined function plus the line's offset in it, so it does not
 * depend on the source path, the signature, or edits to other functions. functions are those of file. Missing
 * or unreadable debug information yields no rows. Fails only with -ENOMEM. */
[[nodiscard]] int bm_source_locate_code(const struct bm_elf *file, const bm_functions *functions,
					const struct bm_rows *steps, unsigned threads,
					struct bm_rows *positions, struct bm_error *err);

/* Finds the inline stack of each of addresses, which are internal and in the view site. Initializes profile,
 * which the caller frees, with only names and frames. In a row of frames, count is the line, and start_line
 * the line of the declaration. An address without readable debug information has no rows. Fails only with
 * -ENOMEM. */
[[nodiscard]] int bm_source_find_frames(const struct bm_binary_profile *binary, const bm_functions *functions,
					const struct bm_rows *addresses, struct bm_source_profile *profile,
					struct bm_error *err);
