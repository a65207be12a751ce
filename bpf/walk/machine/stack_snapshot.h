/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* stack_snapshot.h: the parts of a thread's stack from which the collector finds its callers. A snapshot is
 * only a copy of memory: collector/stack/ decides which of its words are return addresses. */
#pragma once
#include "bpf/walk/machine/compat.h"
#include "bpf/walk/machine/path.h"
#include "bpf/walk/machine/uop.h"

enum {
	BM_FRAME_RECORDS_MAX = 128,
	BM_STACK_CHUNK_SIZE = 256, /* bytes read at once; divides the page size */
	BM_STACK_CHUNKS_MAX = 32,
	BM_STACK_BASE_SIZE = 512,
};

/* The two words that a frame pointer points to. */
struct bm_frame_record {
	__u64 frame_pointer, return_address;
};

struct bm_stack_snapshot {
	__u64 stack_pointer, frame_pointer;
	__u64 top_address; /* of the first chunk */
	__u32 nanoseconds; /* the time taken to copy the stack, for a sample without a walk */
	__u16 record_count, chunk_count;
	/* The stack beyond the end of the frame-pointer chain, with the frames of the C library's start-up
	 * code. base_address is 0 if it was not copied. */
	__u64 base_address;
	__u8 base[BM_STACK_BASE_SIZE];
	/* record_count frame records, starting with the one at frame_pointer; then chunk_count consecutive
	 * chunks from the top of the stack. */
	struct bm_frame_record data[BM_FRAME_RECORDS_MAX + BM_STACK_CHUNKS_MAX * BM_STACK_CHUNK_SIZE /
								   sizeof(struct bm_frame_record)];
};

/* The data from which the collector computes the call chain of a walk. */
struct bm_walk_stack {
	/* For each branch of the path: the low bits of RSP after it, and its bm_make_branch_kind(). */
	__u32 stack_pointers[BM_WALK_DEPTH];
	__u8 branch_kinds[BM_WALK_DEPTH];
	struct bm_stack_snapshot snapshot; /* at the start of the walk */
};

/* Packs the micro-op of a branch, from BM_OP_JUMP_IF to BM_OP_RETURN, with the length of its instruction. */
BM_INLINE __u8 bm_make_branch_kind(__u64 op, __u64 length)
{
	return (__u8)((op - BM_OP_JUMP_IF) << 4 | length);
}

/* Returns the micro-op in a result of bm_make_branch_kind(). */
BM_INLINE __u64 bm_get_branch_op(__u8 kind)
{
	return BM_OP_JUMP_IF + (kind >> 4);
}

/* Returns the instruction length in a result of bm_make_branch_kind(). */
BM_INLINE __u64 bm_get_branch_length(__u8 kind)
{
	return kind & 15;
}

/* Returns the address of the frame record with the given index, at most snapshot->record_count. */
BM_INLINE __u64 bm_get_record_address(const struct bm_stack_snapshot *snapshot, __u64 index)
{
	return index ? snapshot->data[bm_wrap_index(index - 1, BM_FRAME_RECORDS_MAX)].frame_pointer
		     : snapshot->frame_pointer;
}

/* Returns the number of bytes at the start of snapshot that are in use. */
BM_INLINE __u64 bm_get_snapshot_size(const struct bm_stack_snapshot *snapshot)
{
	return __builtin_offsetof(struct bm_stack_snapshot, data) +
	       snapshot->record_count * sizeof(struct bm_frame_record) +
	       (__u64)snapshot->chunk_count * BM_STACK_CHUNK_SIZE;
}
