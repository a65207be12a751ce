/* basic_blocks.h: BOLT's basic blocks of one function, and the fall-through counts between them. */
#pragma once
#include "exporter/disasm/disassembly.h"
#include "exporter/elf/functions.h"
#include "exporter/profile/counting.h"

struct bm_bolt_block {
	uint64_t start;
	uint64_t last;	      /* the address of its last instruction */
	uint64_t chain_id;    /* equal for blocks that are connected by fall-throughs */
	__int128 count_delta; /* its incoming fall-through count minus that of the previous block */
};

/* May be reused for any number of functions, and is freed with bm_vec_free(). */
struct bm_bolt_blocks {
	struct bm_bolt_block *items;
	size_t count, capacity;
	const struct bm_function *function;
	const uint8_t *byte_flags;
	const uint8_t *x86_code; /* NULL for another architecture */
};

/* Replaces blocks with the basic blocks of function, which must have byte_flags. Returns false if out of
 * memory. */
[[nodiscard]] bool bm_bolt_blocks_build(struct bm_bolt_blocks *blocks, const struct bm_disasm *disasm,
					const struct bm_function *function);

/* The source of the branch that starts a range. */
enum bm_range_origin {
	BM_RANGE_FROM_INTERNAL,
	BM_RANGE_FROM_EXTERNAL, /* not known to be a return */
	BM_RANGE_FROM_RETURN,	/* from another function */
};

/* A return to the start of a block completes the fall-through from the call before it. Returns the address of
 * that call for a range that begins at start in function, whose flags are byte_flags; start if there is none.
 */
uint64_t bm_bolt_extend_range(const struct bm_function *function, const uint8_t *byte_flags, uint64_t start,
			      enum bm_range_origin origin);

/* Adds count to the fall-throughs from start, which must be in the function, to end. Returns false if the
 * instructions do not allow that range. */
[[nodiscard]] bool bm_bolt_blocks_add_range(struct bm_bolt_blocks *blocks, uint64_t start, uint64_t end,
					    enum bm_range_origin origin, uint64_t count);

/* Returns the size in bytes of the block that contains address. */
uint64_t bm_bolt_blocks_get_size(const struct bm_bolt_blocks *blocks, uint64_t address);

/* Appends a branch (last instruction, start of the next block) to edges for each fall-through with a count.
 * edges must have capacity for blocks->count more rows. */
void bm_bolt_blocks_append_edges(const struct bm_bolt_blocks *blocks, struct bm_rows *edges);
