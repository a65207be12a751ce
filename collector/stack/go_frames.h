/* go_frames.h: unwind rules for Go code, which has no .eh_frame, from the frame sizes in .gopclntab. */
#pragma once
#include "collector/stack/unwind_rule.h"
#include "common/vec.h"

/* Sorted by address. Each range ends where the next one starts. */
typedef BM_VEC(struct bm_go_frame_range {
	uint64_t start;
	int32_t frame_size; /* without the return address; negative if there is no known caller */
	bool writes_stack_pointer;
}) bm_go_frames;

/* Fills the empty frames from the ELF file fd; the caller frees it. It stays empty if the file has no valid
 * Go table, or if allocation fails. */
void bm_go_frames_read(int fd, bm_go_frames *frames);
/* Returns the rule at the link-time address, which is in a call instruction if is_caller is set. */
struct bm_unwind_rule bm_go_frames_get_rule(const bm_go_frames *frames, uint64_t address, bool is_caller);
