/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* step.h: the general path, which runs any micro-op without vector operands, even with unknown inputs. */
#pragma once
#include "bpf/walk/integer/arithmetic.h"
#include "bpf/walk/integer/shift.h"
#include "bpf/walk/machine/clobber.h"
#include "bpf/walk/string_ops.h"
#include "bpf/walk/vector/x87.h"

/* A host may define this as a condition, to skip the work for call stacks. */
#ifndef BM_RECORDS_BRANCH_DETAILS
#define BM_RECORDS_BRANCH_DETAILS 1
#endif

/* Appends the branch op from walk->ip to target to the path, and jumps. The instruction ends at next_ip, and
 * has already updated RSP. Returns 0 if the walk has ended. */
BM_INLINE int bm_take_branch(struct bm_walk *walk, __u64 op, __u64 next_ip, __u64 target)
{
	__u64 count = bm_wrap_index(walk->path.count, BM_WALK_DEPTH);

	if (BM_RECORDS_BRANCH_DETAILS) {
		walk->stack.stack_pointers[count] = (__u32)walk->scalars[BM_RSP].bits;
		walk->stack.branch_kinds[count] = bm_make_branch_kind(op, next_ip - walk->ip);
	}
	walk->path.branches[count] = (struct bm_walk_branch){ walk->ip, target };
	walk->path.count = (__u16)(count + 1);
	walk->ip = target;
	return bm_hide_value(count) == BM_WALK_DEPTH - 1 ? bm_end_walk(walk, BM_END_FULL_DEPTH) : 1;
}

/* Computes walk->flags from the pending operands, if there are any. */
BM_INLINE void bm_materialize_flags(struct bm_walk *walk)
{
	if (walk->pending == BM_PENDING_NONE)
		return;

	__u64 padding = walk->pending_padding & 63, subtracts = walk->pending == BM_PENDING_DIFFERENCE;
	__u64 size = padding < 48 ? 3 - padding / 32 : (56 - padding) / 8,
	      y = subtracts ? walk->pending_y : -walk->pending_y;

	bm_add_values(bm_make_known(walk->pending_x >> padding), bm_make_known(y >> padding),
		      bm_make_known(0), subtracts, size & 3, &walk->flags);
	walk->pending = BM_PENDING_NONE;
}

/* Runs BM_OP_CONTROL on walk->y, and sets walk->result. Returns 0 if the walk has ended. */
BM_SUBPROG int bm_walk_access_control(struct bm_walk *walk)
{
	enum {
		X87_CONTROL_WRITABLE = 0x1f3f,
		X87_CONTROL_SET = 0x40
	};

	if (!walk)
		return 0;
	switch (walk->uop.aux) {
	case BM_CONTROL_READ_MXCSR:
		walk->result = bm_mask_value(walk->mxcsr, 0xffff);
		return 1;
	case BM_CONTROL_WRITE_MXCSR:
		walk->mxcsr = walk->y;
		return (walk->y.bits & ~walk->y.unknown) >> 16 ? bm_end_walk(walk, BM_END_INSTRUCTION) : 1;
	case BM_CONTROL_READ_X87:
		walk->result = walk->x87_control;
		return 1;
	case BM_CONTROL_WRITE_X87:
		walk->x87_control = bm_join_bits(bm_mask_value(walk->y, X87_CONTROL_WRITABLE),
						 bm_make_known(X87_CONTROL_SET));
		return 1;
	case BM_CONTROL_READ_X87_STATUS:
		walk->result = bm_get_x87_status(walk);
		return 1;
	case BM_CONTROL_WRITE_FLAGS:
		walk->flags = bm_merge_bits((struct bm_value){ bm_convert_rflags(walk->y.bits),
							       bm_convert_rflags(walk->y.unknown) },
					    walk->flags, BM_OF);
		return 1;
	default:
		bm_write_scalar(walk, BM_RAX, 2, walk->timestamp_counter);
		bm_write_scalar(walk, BM_RDX, 2, bm_shift_right(walk->timestamp_counter, 32));
		walk->result = bm_make_unknown(BM_ALL); /* the processor ID of RDTSCP */
		return 1;
	}
}

/* Runs a micro-op from BM_OP_MOVE_WIDE to BM_OP_X87 on walk->x and walk->y. Returns 1 on success, 0 if the
 * walk has ended, or BM_REPEAT if a string instruction has iterations left. */
BM_INLINE int bm_run_uncommon_op(struct bm_walk *walk)
{
	__u64 op = walk->uop.op & BM_OP_MASK;

	if (op == BM_OP_MOVE_WIDE) {
		walk->result = bm_make_known((__u64)walk->uop.disp << 32 | walk->uop.imm);
		return 1;
	}
	if (op <= BM_OP_SHRD)
		return bm_walk_run_shift(walk);
	if (op < BM_OP_BITS)
		return bm_walk_run_arithmetic(walk);
	if (op == BM_OP_BITS)
		return bm_walk_run_bit_op(walk);
	if (op == BM_OP_CONTROL)
		return bm_walk_access_control(walk);

	int status = op == BM_OP_CLOBBER  ? bm_walk_clobber_outputs(walk)
		     : op == BM_OP_STRING ? bm_walk_run_string_op(walk)
					  : bm_walk_run_x87_op(walk);

	walk->uop.a = BM_DISCARD;
	return status;
}

/* Subtracts 8 from RSP, and sets the micro-op's address to the new RSP. */
BM_INLINE void bm_grow_stack(struct bm_walk *walk)
{
	walk->scalars[BM_RSP] = bm_taint_value(walk->scalars[BM_RSP].bits - 8, walk->scalars[BM_RSP].unknown);
	walk->scalars[BM_ADDRESS] = walk->scalars[BM_RSP];
}

/* Sets RSP to the micro-op's address plus 8 + extra_bytes. */
BM_INLINE void bm_shrink_stack(struct bm_walk *walk, __u64 extra_bytes)
{
	walk->scalars[BM_RSP] = bm_taint_value(walk->scalars[BM_ADDRESS].bits + 8 + extra_bytes,
					       walk->scalars[BM_ADDRESS].unknown);
}

/* Runs a micro-op from BM_OP_JUMP_IF to BM_OP_RETURN. Returns 0 if the walk has ended. */
BM_INLINE int bm_run_branch(struct bm_walk *walk, const struct bm_uop *uop, __u64 op)
{
	struct bm_value target = bm_make_known(walk->scalars[BM_NEXT_IP].bits + (__u64)(__s64)uop->disp);

	if (op >= BM_OP_JUMP_TO)
		target = *bm_get_scalar(walk, uop->c);
	if (target.unknown)
		return bm_end_walk(walk, BM_END_UNKNOWN_TARGET);
	if (op == BM_OP_CALL || op == BM_OP_CALL_TO) {
		bm_grow_stack(walk);
		walk->result = walk->scalars[BM_NEXT_IP];
		if (!bm_store_scalar(walk, 3))
			return 0;
	}
	if (op == BM_OP_RETURN)
		bm_shrink_stack(walk, uop->imm & 0xffff);
	return bm_take_branch(walk, op, walk->scalars[BM_NEXT_IP].bits, target.bits);
}

/* Runs a micro-op from BM_OP_MOVE to BM_OP_POP, and sets walk->result. */
BM_INLINE void bm_run_common_op(struct bm_walk *walk, const struct bm_uop *uop, __u64 op)
{
	struct bm_value y = bm_read_scalar(walk, uop->c, uop->c_size), flags;

	if (op <= BM_OP_MOVE_SIGNED) {
		walk->result = op == BM_OP_MOVE ? y : bm_extend_value(y, uop->c_size);
		return;
	}
	if (op >= BM_OP_PUSH) {
		walk->result = y;
		if (op == BM_OP_PUSH)
			bm_grow_stack(walk);
		else
			bm_shrink_stack(walk, 0);
		return;
	}

	struct bm_value x = bm_read_scalar(walk, uop->b, uop->size);

	if (op <= BM_OP_SUB) {
		walk->result = bm_add_values(x, y, bm_make_known(0), op - BM_OP_ADD, uop->size, &flags);
	} else if (op <= BM_OP_XOR) {
		walk->result = op == BM_OP_AND	? bm_value_and(x, y)
			       : op == BM_OP_OR ? bm_value_or(x, y)
						: bm_value_xor(x, y);
		flags = bm_compute_flags(walk->result, uop->size);
	} else {
		walk->result = bm_select_value(bm_test_condition(walk, uop->aux), y, x);
		return;
	}
	bm_set_flags(walk, flags, uop->aux);
}

/* Runs walk->uop. Returns 0 if the walk has ended, and a positive value otherwise. */
BM_SUBPROG int bm_walk_step(struct bm_walk *walk)
{
	if (!walk)
		return 0;

	const struct bm_uop *uop = &walk->uop;
	__u64 op = uop->op & BM_OP_MASK;

	bm_materialize_flags(walk);
	walk->scalars[BM_NEXT_IP].bits = walk->ip + uop->length;
	walk->scalars[BM_IMMEDIATE].bits = (__u64)(__s64)(__s32)uop->imm;
	if (uop->op & BM_OP_ADDRESSED) {
		bm_compute_address(walk, uop);
		if (uop->op & BM_OP_LOADS && !bm_load_scalar(walk, uop->c_size))
			return 0;
	}
	if (op < BM_OP_JUMP_IF) {
		if (op == BM_OP_STOP)
			return bm_end_walk(walk, uop->aux);
		bm_run_common_op(walk, uop, op);
	} else if (op <= BM_OP_RETURN) {
		struct bm_value taken =
			op == BM_OP_JUMP_IF ? bm_test_condition(walk, uop->aux) : bm_make_known(1);

		if (taken.unknown)
			return bm_end_walk(walk, BM_END_UNKNOWN_CONDITION);
		if (taken.bits)
			return bm_run_branch(walk, uop, op);
		goto next;
	} else {
		walk->x = bm_read_scalar(walk, uop->b, uop->size);
		walk->y = bm_read_scalar(walk, uop->c, uop->c_size);

		int status = bm_run_uncommon_op(walk);

		if (status != 1)
			return status;
	}
	if (uop->a != BM_MEMORY)
		bm_write_scalar(walk, uop->a, uop->size, walk->result);
	else if (!bm_store_scalar(walk, uop->size))
		return 0;
next:
	walk->ip = walk->scalars[BM_NEXT_IP].bits;
	return 1;
}
