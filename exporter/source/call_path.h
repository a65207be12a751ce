/* call_path.h: finds the code that usually runs before an indirect call.
 *
 * LLVM merges similar calls from several blocks into one instruction, which has no line and no pseudo probe.
 * Without a source location its targets are lost, and the compiler promotes none of those calls. The code
 * before the instruction identifies the source call that it usually executes. */
#pragma once
#include "exporter/source/address_counts.h"

constexpr int BM_CALL_PATH_LENGTH_MAX = 32;

/* The addresses of instructions in reverse order of execution, starting with the call. */
struct bm_call_path {
	uint64_t addresses[BM_CALL_PATH_LENGTH_MAX];
	size_t length;
};

/* Caches the jumps of one function. Zero it before the first use, and use it for one binary on one thread. */
struct bm_call_path_finder {
	const struct bm_function *function;
	struct bm_rows jumps; /* incoming */
};

/* Sets path to the instructions through which over half of the executions of the indirect call or jump at
 * address pass. It ends at a call, or after a conditional branch. It is empty for any other instruction.
 * Returns false if out of memory. */
[[nodiscard]] bool bm_call_path_find(struct bm_call_path_finder *finder,
				     const struct bm_address_counts *counts, uint64_t address,
				     struct bm_call_path *path);
/* Frees and zeroes finder. Accepts a zeroed one. */
void bm_call_path_finder_free(struct bm_call_path_finder *finder);
