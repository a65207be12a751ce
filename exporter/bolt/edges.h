/* edges.h: turns counts by address into edges by function and offset. Addresses in a fragment that has an
 * address translation table become offsets in BOLT's input function; all others stay as they are. */
#pragma once
#include "exporter/disasm/disassembly.h"
#include "exporter/elf/bat.h"

struct bm_bolt_location {
	const struct bm_function *function; /* the hot fragment, or NULL if unknown */
	uint64_t offset;
};

typedef BM_VEC(struct bm_bolt_edge {
	struct bm_bolt_location source, target;
	uint64_t count, mispredictions;
	bool has_approximate_source; /* BOLT added the instruction, so source is an earlier one. */
	bool is_recursive_call;
}) bm_bolt_edges;

/* Labels the start of each block in the tables of the decoded functions of disasm. */
void bm_bolt_label_input_blocks(struct bm_disasm *disasm, const struct bm_bat *bat);

/* Returns whether BOLT moved function, which has no symbol, so that its name in the input is unknown. */
bool bm_bolt_has_lost_name(const struct bm_bat *bat, const struct bm_function *function);

/* Returns the location of address, which is in function. It is unknown if function is NULL, or has no name in
 * BOLT's input. */
struct bm_bolt_location bm_bolt_translate_address(const struct bm_disasm *disasm, const struct bm_bat *bat,
						  const struct bm_function *function, uint64_t address,
						  enum bm_bat_role role);

/* Appends the edge for the branch or IP sample in row, whose source is in function (NULL: in none), unless it
 * has no counterpart in BOLT's input. Returns false if out of memory. */
[[nodiscard]] bool bm_bolt_add_branch(const struct bm_disasm *disasm, const struct bm_bat *bat,
				      const struct bm_function *function, const struct bm_row *row,
				      bm_bolt_edges *edges);
/* Appends the edges between input blocks for the fall-through to row's target in function, which must have a
 * table. Returns false if out of memory. */
[[nodiscard]] bool bm_bolt_add_fall_through(const struct bm_disasm *disasm, const struct bm_bat *bat,
					    const struct bm_function *function, const struct bm_row *row,
					    bm_bolt_edges *edges);
