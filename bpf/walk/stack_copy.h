/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* stack_copy.h: fills a stack snapshot from the memory of a thread. */
#pragma once
#include "bpf/walk/machine/stack_snapshot.h"

/* Defined by the host: copies size bytes at address in the thread of snapshot to buffer. Returns 0 on
 * success. */
BM_INLINE int bm_host_read_stack(struct bm_stack_snapshot *snapshot, void *buffer, __u32 size, __u64 address);

enum {
	BM_RED_ZONE_SIZE = 128,
	BM_FRAME_SIZE_MAX = 1 << 20,
	BM_CODE_ADDRESS_MIN = 4096,
	BM_STACK_POINTEE_DISTANCE = 1 << 14, /* A word that points less far up the stack is data. */
	/* A shorter chain suggests that RBP is a general register, so the callers must be found in the
	 * chunks. */
	BM_PLAUSIBLE_RECORDS_MIN = 3,
};

enum bm_record_status {
	BM_RECORD_INVALID,
	BM_RECORD_CONTINUES, /* Its frame pointer points to a nearby older frame. */
	BM_RECORD_LEAVES_STACK,
};

/* Appends the next record of the frame-pointer chain to snapshot. Returns an enum bm_record_status. */
BM_SUBPROG int bm_copy_frame_record(struct bm_stack_snapshot *snapshot)
{
	if (!snapshot)
		return BM_RECORD_INVALID;

	__u64 index = bm_wrap_index(snapshot->record_count, BM_FRAME_RECORDS_MAX);
	__u64 address = bm_get_record_address(snapshot, index);
	struct bm_frame_record *record = &snapshot->data[index];

	if (address % 8 || address < BM_FRAME_SIZE_MAX ||
	    bm_host_read_stack(snapshot, record, sizeof(*record), address) ||
	    record->return_address < BM_CODE_ADDRESS_MIN ||
	    record->return_address - address < BM_STACK_POINTEE_DISTANCE)
		return BM_RECORD_INVALID;
	snapshot->record_count++;
	return record->frame_pointer - address - 1 < BM_FRAME_SIZE_MAX ? BM_RECORD_CONTINUES
								       : BM_RECORD_LEAVES_STACK;
}

/* Copies the bytes after the last frame record to snapshot->base. Returns 0. */
BM_SUBPROG int bm_copy_stack_base(struct bm_stack_snapshot *snapshot)
{
	if (!snapshot || !snapshot->record_count)
		return 0;

	__u64 address =
		bm_get_record_address(snapshot, snapshot->record_count - 1u) + sizeof(struct bm_frame_record);

	if (!bm_host_read_stack(snapshot, snapshot->base, sizeof(snapshot->base), address))
		snapshot->base_address = address;
	return 0;
}

/* Copies the frame-pointer chain until it leaves the stack or has BM_FRAME_RECORDS_MAX records. */
BM_SUBPROG int bm_copy_frame_records(struct bm_stack_snapshot *snapshot)
{
	int status = BM_RECORD_CONTINUES;

	if (!snapshot)
		return BM_RECORD_INVALID;
	bm_for_no_unroll(int i = 0; i < BM_FRAME_RECORDS_MAX; i++) {
		if (snapshot->record_count >= BM_FRAME_RECORDS_MAX)
			break;
		status = bm_copy_frame_record(snapshot);
		if (status != BM_RECORD_CONTINUES)
			break;
	}
	return status;
}

/* Appends the next chunk to snapshot, unless it starts at or above end. Returns 0 if there are no more. */
BM_SUBPROG int bm_copy_stack_chunk(struct bm_stack_snapshot *snapshot, __u64 end)
{
	if (!snapshot)
		return 0;

	__u64 offset = bm_wrap_index(snapshot->chunk_count, BM_STACK_CHUNKS_MAX) * BM_STACK_CHUNK_SIZE;
	__u64 address = snapshot->top_address + offset, record_count = bm_hide_value(snapshot->record_count);

	if (address >= end || record_count > BM_FRAME_RECORDS_MAX)
		return 0;
	if (!bm_host_read_stack(snapshot, (__u8 *)&snapshot->data[record_count] + offset, BM_STACK_CHUNK_SIZE,
				address)) {
		snapshot->chunk_count++;
		return 1;
	}
	if (offset)
		return 0;
	/* The red zone and the unused part of a frame can be in a page that is not present. */
	snapshot->top_address += BM_STACK_CHUNK_SIZE;
	return 1;
}

/* Fills snapshot, whose stack_pointer and frame_pointer the caller has set. Returns 0. */
BM_SUBPROG int bm_copy_stack(struct bm_stack_snapshot *snapshot)
{
	if (!snapshot)
		return 0;

	/* After an epilogue has popped a register, unwind tables still locate it in the red zone. */
	__u64 start = snapshot->stack_pointer - BM_RED_ZONE_SIZE, end = ~0ull;

	snapshot->top_address = start & -(__u64)BM_STACK_CHUNK_SIZE;
	snapshot->base_address = snapshot->record_count = snapshot->chunk_count = 0;
	if (snapshot->frame_pointer - start < BM_FRAME_SIZE_MAX) {
		int status = bm_copy_frame_records(snapshot);

		bm_copy_stack_base(snapshot);
		if (snapshot->record_count >= BM_PLAUSIBLE_RECORDS_MIN)
			end = snapshot->frame_pointer + sizeof(struct bm_frame_record);
		/* Go's chain continues from the system stack to that of a goroutine. */
		if (status == BM_RECORD_LEAVES_STACK)
			bm_copy_frame_records(snapshot);
	}
	bm_for_no_unroll(int i = 0; i < BM_STACK_CHUNKS_MAX; i++)
		if (!bm_copy_stack_chunk(snapshot, end))
			break;
	return 0;
}
