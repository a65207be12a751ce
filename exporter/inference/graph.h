/* graph.h: the control-flow graph of one function, with the branches and ranges that were measured on it.
 * Calls end blocks too, since they end ranges. */
#pragma once
#include "exporter/disasm/disassembly.h"
#include "exporter/elf/functions.h"
#include "exporter/inference/solver.h"
#include "exporter/profile/counting.h"

/* The measured counts of a binary. Each table is sorted. */
struct bm_measurements {
	struct bm_rows branches;  /* view branch; 0 for an external end */
	struct bm_rows incoming;  /* view incoming: the branches between functions */
	struct bm_rows ranges;	  /* view range */
	struct bm_rows samples;	  /* view site */
	struct bm_rows not_taken; /* view branch, source only */
};

/* Fills measured->incoming, which the caller frees, from measured->branches. Returns false if out of memory.
 */
[[nodiscard]] bool bm_measurements_index_incoming(struct bm_measurements *measured,
						  const struct bm_disasm *disasm, unsigned threads);

struct bm_graph_block {
	uint64_t start, last;	/* addresses of its first and last instruction */
	uint64_t direct_target; /* of the last instruction; 0 unless that is a direct call or jump */
	enum bm_insn_kind kind; /* of the last instruction */
	uint32_t insn_count;
	uint32_t first_edge, edge_count; /* outgoing; a fall-through is the first */
	bool falls_through;		 /* true also for a call that can return */
	bool is_fatal;			 /* It traps, or calls a function that never returns. */

	uint64_t sample_count, not_taken_count;
	uint64_t incoming_count, taken_count; /* of branches, calls and returns to it, and from it */
	uint64_t mispredictions;	      /* of the taken branches from it */
	uint64_t range_count;		      /* of the ranges that cover it */
	uint64_t range_start_count, range_end_count;
	uint64_t return_range_count; /* of the ranges that start at it after a return */
};

/* Returns whether a range that covers block can extend into the next block. */
static inline bool bm_block_continues_range(const struct bm_graph_block *block)
{
	return block->falls_through && block->kind != BM_INSN_CALL;
}

struct bm_graph_edge {
	uint32_t source, target; /* indexes of blocks, or BM_FLOW_EXTERNAL */
	bool is_branch;		 /* It is a taken branch from this function. */
	bool is_to_fragment;	 /* Its target is a cold fragment of this function. */
	uint64_t address;	 /* of its target; 0 if that is unknown or outside the binary */
	uint64_t count;		 /* For the fall-through after a call, the returns. */
};

/* Initialize to zero. May be reused for any number of functions. */
struct bm_function_graph {
	BM_VEC(struct bm_graph_block) blocks; /* by address */
	BM_VEC(struct bm_graph_edge) edges;   /* by source; entries come last, from that of block 0 on */
	uint32_t first_entry;
	double match_count, mismatch_count; /* counts that the instructions allow, and the remainder */
};

/* Flags the targets of the measured branches in function, which must have byte_flags, as labels. */
void bm_graph_label_targets(const struct bm_disasm *disasm, const struct bm_function *function,
			    const struct bm_measurements *measured);
/* Builds the graph of function, which must have byte_flags, after calling bm_graph_label_targets(). Each
 * address in extra_entries also gets a label and an entry edge. It only reads disasm if the labels are
 * already set. Returns false if out of memory. */
[[nodiscard]] bool bm_graph_build(struct bm_function_graph *graph, const struct bm_disasm *disasm,
				  const struct bm_function *function, const struct bm_measurements *measured,
				  const struct bm_rows *extra_entries);
/* Fills flow with the blocks and edges of graph in the same order; the caller sets their weights. Returns
 * false if out of memory. */
[[nodiscard]] bool bm_graph_init_flow(const struct bm_function_graph *graph, struct bm_flow_graph *flow);
/* Frees the blocks and edges of graph. Accepts a zeroed graph. */
void bm_graph_free(struct bm_function_graph *graph);

/* Returns the block that contains address, or NULL if address is before the first block or after the last
 * instruction of its block. */
struct bm_graph_block *bm_graph_find_block(const struct bm_function_graph *graph, uint64_t address);
