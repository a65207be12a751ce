/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* fast_path.h: runs the common instructions whose inputs are all known, about 90% of those executed.
 * It runs them directly from their template, and evaluates their flags lazily. */
#pragma once
#include "bpf/walk/fetch.h"
#include "bpf/walk/step.h"
#include "bpf/walk/vector/vector.h"

enum {
	BM_FALLBACK = 2,   /* No state has changed, and the general path must run the instruction. */
	BM_BATCH_SIZE = 8, /* instructions per call; a larger batch saves calls but lengthens verification */
};

/* Returns 1 or 0 if the condition code can be evaluated without materializing the flags, else BM_FALLBACK. */
BM_INLINE __u64 bm_fast_test_condition(const struct bm_walk *walk, __u64 code)
{
	enum {
		BELOW = 1,
		EQUAL,
		BELOW_OR_EQUAL,
		SIGN,
		LESS = 6,
		LESS_OR_EQUAL,
		ORDER_TESTS = 1 << BELOW | 1 << BELOW_OR_EQUAL | 1 << LESS | 1 << LESS_OR_EQUAL,
	};
	__u64 x = walk->pending_x, y = walk->pending_y, test = code / 2, is_true;

	if (walk->pending == BM_PENDING_NONE) {
		struct bm_value value = bm_test_condition(walk, code);

		return value.unknown ? BM_FALLBACK : value.bits;
	}
	if (test == EQUAL) {
		is_true = bm_is_nonzero(x - y) ^ 1;
	} else if (test == SIGN) {
		is_true = (x - y) >> 63;
	} else if (walk->pending == BM_PENDING_SUM || !(ORDER_TESTS >> test & 1)) {
		return BM_FALLBACK;
	} else {
		__u64 bias = test >> 2 << 63, or_equal = (1 << BELOW_OR_EQUAL | 1 << LESS_OR_EQUAL) >> test;

		is_true = bm_is_less(x ^ bias, y ^ bias) | (or_equal & ~bm_is_nonzero(x - y));
	}
	return (is_true ^ code) & 1;
}

/* Returns a pointer to the cached bytes at address, for an access of 64 - padding bits. Returns NULL if the
 * access crosses a line boundary or the walk has ended. */
BM_INLINE __u8 *bm_fast_find_word(struct bm_walk *walk, __u64 address, __u64 padding)
{
	if (bm_hide_value(address % BM_LINE_SIZE * 8 - padding + 64) > 8 * BM_LINE_SIZE)
		return 0;

	struct bm_memory_line *line = bm_get_line(walk, address);

	return line ? line->bits + bm_wrap_index(address, BM_LINE_SIZE) : 0;
}

/* The unknown mask of the word that a result of bm_fast_find_word() points to, as an lvalue. */
#define bm_get_unknown_mask(word)                                                                            \
	(*(bm_unaligned_word *)((word) + __builtin_offsetof(struct bm_memory_line, unknown)))

/* Stores the bits of value that mask selects in the cached word, and marks them as known. */
BM_INLINE void bm_fast_store(__u8 *word, __u64 value, __u64 mask)
{
	*(bm_unaligned_word *)word ^= (*(bm_unaligned_word *)word ^ value) & mask;
	bm_get_unknown_mask(word) &= ~mask;
}

/* Pushes value. Returns 0, without pushing, if RSP is unknown or bm_fast_find_word() fails. */
BM_INLINE int bm_fast_push(struct bm_walk *walk, __u64 value)
{
	__u8 *top = walk->scalars[BM_RSP].unknown
			    ? 0
			    : bm_fast_find_word(walk, walk->scalars[BM_RSP].bits - 8, 0);

	if (!top)
		return 0;
	bm_fast_store(top, value, BM_ALL);
	walk->scalars[BM_RSP].bits -= 8;
	return 1;
}

/* Returns x op y for an op from BM_OP_ADD to BM_OP_XOR, and makes its flags pending. Ignores the upper
 * padding bits of x and y for the flags, and does not clear them in the result. */
BM_INLINE __u64 bm_fast_compute(struct bm_walk *walk, __u64 op, __u64 x, __u64 y, __u64 padding)
{
	walk->pending_padding = (__u32)padding;
	if (op <= BM_OP_SUB) {
		y = op == BM_OP_ADD ? -y : y;
		walk->pending = op == BM_OP_ADD ? BM_PENDING_SUM : BM_PENDING_DIFFERENCE;
		walk->pending_x = x << padding;
		walk->pending_y = y << padding;
		return x - y;
	}

	/* The flags of a logical result are those of comparing it with 0. */
	__u64 result = op == BM_OP_AND ? x & y : op == BM_OP_OR ? x | y : x ^ y;

	walk->pending = BM_PENDING_DIFFERENCE;
	walk->pending_x = result << padding;
	walk->pending_y = 0;
	return result;
}

/* Skips a vector instruction whose result would be unknown. If MXCSR is unknown, that includes packed
 * arithmetic and the nearby packed loads of its inputs: most numeric loops never branch on their data.
 * Returns 1 if the instruction was skipped, else BM_FALLBACK. */
BM_INLINE int bm_skip_vector(struct bm_walk *walk, const struct bm_insn_template *insn, __u64 next_ip)
{
	__u64 known = ~bm_get_unknown_registers(walk);
	__u64 conditions =
		(known >> (insn->uop.b & 63) & 1) * BM_SKIP_B_KNOWN |
		(known >> (insn->uop.c & 63) & 1) * BM_SKIP_C_KNOWN |
		(bm_is_nonzero(walk->mxcsr.unknown & BM_MXCSR_CONTROL) ^ 1) * BM_SKIP_MXCSR_KNOWN |
		(bm_is_nonzero((next_ip - walk->skipped_ip + BM_SKIP_DISTANCE) / (2 * BM_SKIP_DISTANCE)) ^
		 1) * BM_SKIP_NEAR_SKIPPED;

	if (!(insn->skip_table >> conditions & 1))
		return BM_FALLBACK;
	walk->valid_vectors &= ~(1u << (insn->uop.a & (BM_VECTORS - 1)));
	walk->skipped_ip ^= (walk->skipped_ip ^ next_ip) & -(__u64)insn->is_packed_arithmetic;
	if ((insn->uop.op & BM_OP_MASK) == BM_OP_V_FLOAT)
		bm_clobber_float_status(walk);
	walk->ip = next_ip;
	return 1;
}

/* Runs the instruction with the bytes code. Returns 1 on success, 0 if the walk has ended, or BM_FALLBACK, in
 * which case the caller must still check walk->end. */
BM_INLINE int bm_fast_step(struct bm_walk *walk, const struct bm_insn_template *insn, const __u8 *code,
			   __u64 next_ip)
{
	const struct bm_uop *uop = &insn->uop;
	__u64 op = uop->op & BM_OP_MASK, address = 0;
	__u8 *word = 0;

	if (!insn->is_common)
		return bm_skip_vector(walk, insn, next_ip);
	if (op >= BM_OP_JUMP_IF && op <= BM_OP_CALL) {
		__u64 taken = op == BM_OP_JUMP_IF ? bm_fast_test_condition(walk, uop->aux) : 1;

		if (!taken) {
			walk->ip = next_ip;
			return 1;
		}
		if (taken == BM_FALLBACK || (op == BM_OP_CALL && !bm_fast_push(walk, next_ip)))
			return BM_FALLBACK;
		return bm_take_branch(walk, op, next_ip, next_ip + (__u64)bm_read_disp(insn, code));
	}
	walk->scalars[BM_IMMEDIATE].bits = (__u64)bm_read_imm(insn, code);
	if (uop->op & BM_OP_ADDRESSED) {
		walk->scalars[BM_NEXT_IP].bits = next_ip;

		const struct bm_value *base = bm_get_scalar(walk, uop->base),
				      *index = bm_get_scalar(walk, uop->index);

		if (base->unknown | index->unknown)
			return BM_FALLBACK;
		address = base->bits + (index->bits << (uop->scale & 3)) + (__u64)bm_read_disp(insn, code);
		walk->scalars[BM_ADDRESS] = bm_make_known(address);
		if (insn->accesses_memory) {
			word = bm_fast_find_word(walk, address, insn->c_padding);
			if (!word)
				return BM_FALLBACK;
			walk->scalars[BM_MEMORY] =
				(struct bm_value){ *(bm_unaligned_word *)word, bm_get_unknown_mask(word) };
		}
	}

	const struct bm_value *b = bm_get_scalar(walk, uop->b), *c = bm_get_scalar(walk, uop->c);
	__u64 padding = insn->padding & 63, c_padding = insn->c_padding & 63, result = c->bits << c_padding;

	if ((b->unknown | c->unknown) << c_padding)
		return BM_FALLBACK;
	if (op == BM_OP_MOVE) {
		result >>= c_padding;
	} else if (op == BM_OP_MOVE_SIGNED) {
		result = (__u64)((__s64)result >> c_padding);
	} else if (op <= BM_OP_XOR) {
		result = bm_fast_compute(walk, op, b->bits, c->bits, padding);
	} else if (op == BM_OP_SELECT) {
		__u64 is_true = bm_fast_test_condition(walk, uop->aux);

		if (is_true == BM_FALLBACK)
			return BM_FALLBACK;
		result = b->bits ^ ((b->bits ^ c->bits) & -is_true);
	} else if (op == BM_OP_POP || op == BM_OP_RETURN) {
		walk->scalars[BM_RSP] = bm_make_known(address + 8);
		if (op == BM_OP_RETURN)
			return bm_take_branch(walk, op, next_ip, result);
	} else {
		if (op != BM_OP_JUMP_TO && !bm_fast_push(walk, op == BM_OP_PUSH ? result : next_ip))
			return BM_FALLBACK;
		if (op != BM_OP_PUSH)
			return bm_take_branch(walk, op, next_ip, result);
		walk->ip = next_ip;
		return 1;
	}

	struct bm_value *a = bm_get_scalar(walk, uop->a);

	if (uop->a == BM_MEMORY && word)
		bm_fast_store(word, result, BM_ALL >> padding);
	else if (padding <= 32)
		*a = bm_make_known(result << padding >> padding);
	else
		*a = bm_merge_bits(*a, bm_make_known(result), BM_ALL >> padding);
	walk->ip = next_ip;
	return 1;
}

/* Runs up to BM_BATCH_SIZE instructions. Returns 1 on success, 0 if the walk has ended, or BM_FALLBACK if
 * bm_walk_step() must run walk->uop. */
BM_SUBPROG int bm_walk_run_batch(struct bm_walk *walk)
{
	const struct bm_decode_trie *trie = walk ? bm_host_get_trie(walk) : 0;

	if (!trie)
		return 0;
	walk->fuel -= BM_BATCH_SIZE;
	bm_for_no_unroll(int i = 0; i < BM_BATCH_SIZE; i++) {
		const __u8 *code = bm_fetch_insn(walk);
		__u64 edge = code ? bm_find_leaf(walk, trie, code) : 0;

		if (!edge)
			return bm_end_walk(walk, walk->end ? walk->end : BM_END_UNTRANSLATED);

		const struct bm_insn_template *insn = bm_get_template(trie, edge);

		bm_record_access(walk, __builtin_offsetof(struct bm_decode_trie, templates) +
					       (edge & ~BM_LEAF_EDGE));

		int status = bm_fast_step(walk, insn, code, walk->ip + edge % BM_EDGE_FIELD_LIMIT);

		if (status == BM_FALLBACK) {
			bm_instantiate_template(insn, code, &walk->uop);
			if (!bm_has_vector_operands(&insn->uop))
				return walk->end ? 0 : BM_FALLBACK;
			status = bm_walk_run_vector_op(walk);
		}
		if (!status)
			return 0;
	}
	return 1;
}
