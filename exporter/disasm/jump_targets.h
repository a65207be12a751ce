/* jump_targets.h: finds, as BOLT does, the labels that jump tables and other functions reference. */
#pragma once
#include "exporter/disasm/disassembly.h"

/* Decodes the requested functions and the functions that can add labels to them, flags those labels and fills
 * each body's table_targets. Fails only with -ENOMEM. */
[[nodiscard]] int bm_disasm_find_jump_targets(struct bm_disasm *disasm, unsigned threads,
					      struct bm_error *err);

/* Returns the address of the table that the indirect jump at address jump probably reads, or 0. function must
 * have byte_flags. */
uint64_t bm_disasm_find_table(const struct bm_disasm *disasm, const struct bm_function *function,
			      uint64_t jump);
