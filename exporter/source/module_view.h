/* module_view.h: presents a kernel module as a binary whose .text is linked at a nonzero address. The
 * disassembler needs a segment, and the address 0 means external in counts and discarded in DWARF. */
#pragma once
#include "exporter/profile/binary_profile.h"

/* It borrows from the original binary, and must not be moved. */
struct bm_module_view {
	const struct bm_binary_profile *binary; /* the view, or the original if that is no module */
	struct bm_binary_profile module;
	struct bm_elf file, debug;
	struct bm_segment text;
};

/* Initializes view for binary. Returns 0 or -ENOMEM. The caller calls bm_module_view_free() in either case.
 */
[[nodiscard]] int bm_module_view_init(struct bm_module_view *view, const struct bm_binary_profile *binary,
				      struct bm_error *err);
/* Frees what view owns. */
void bm_module_view_free(struct bm_module_view *view);
