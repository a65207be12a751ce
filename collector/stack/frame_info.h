/* frame_info.h: evaluates the call frame information in the .eh_frame of an x86-64 file. libdw's evaluator is
 * not used, because a few bytes of a profiled file can make it allocate gigabytes. */
#pragma once
#include "collector/stack/unwind_rule.h"
#include "common/cursor.h"
#include "common/vec.h"

/* A zeroed object describes no code. */
struct bm_frame_info {
	struct bm_cursor section; /* borrowed */
	uint64_t section_address;
	BM_VEC(struct bm_frame_position {
		uint64_t start;
		size_t offset; /* of the FDE in section */
	})
	positions; /* sorted by start */
};

/* Fills the zeroed info from the bytes of a section at a link-time address. Damaged and unsupported entries
 * are skipped. If allocation fails, info describes no code. */
void bm_frame_info_init(struct bm_frame_info *info, struct bm_cursor section, uint64_t section_address);
/* Frees the index of info. */
void bm_frame_info_free(struct bm_frame_info *info);
/* Sets *rule for the instruction at the link-time address; is_return_address is set for a signal trampoline.
 * Returns false if no entry covers address. */
bool bm_frame_info_find_rule(const struct bm_frame_info *info, uint64_t address, struct bm_unwind_rule *rule);
