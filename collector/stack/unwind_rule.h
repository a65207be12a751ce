/* unwind_rule.h: how to find the caller of an x86-64 frame. */
#pragma once
#include <stdint.h>

/* The register from which the canonical frame address (CFA), the caller's stack pointer, is computed. */
enum bm_frame_base : uint8_t {
	BM_BASE_UNKNOWN, /* The caller cannot be found, or the code is switching stacks. */
	BM_BASE_STACK_POINTER,
	BM_BASE_FRAME_POINTER,
	/* A realigned frame. The frame pointer locates a copy of the return address, but not the CFA. */
	BM_BASE_REALIGNED,
};

/* The CFA is the value of base plus cfa_offset. The return address is the word below the CFA. */
struct bm_unwind_rule {
	int32_t cfa_offset;
	int16_t frame_pointer_offset; /* from the CFA to the caller's RBP; 0 if RBP is unchanged */
	enum bm_frame_base base;
	bool is_return_address; /* set only by bm_unwind_table_get_caller_rule() */
};
