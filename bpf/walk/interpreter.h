/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* interpreter.h: executes a thread ahead on a private copy of its state, and records its taken branches.
 *
 * A host includes this once and defines the functions that memory.h declares. For each walk it calls
 * bm_walk_reset(), sets the registers, and calls bm_walk_start(), bm_walk_run() until that returns 0, and
 * bm_walk_finish(). */
#pragma once
#include "bpf/walk/fast_path.h"

#define BM_RFLAGS_DF_SHIFT 10
#define BM_USER_CS 0x33 /* the selector of Linux's 64-bit user code segment */

/* Resets walk. The caller must then set the general registers, the flags, ip and fs_base. */
BM_INLINE void bm_walk_reset(struct bm_walk *walk)
{
#pragma GCC unroll 32
	for (int i = 0; i < BM_SCALARS; i++)
		walk->scalars[i] = bm_make_unknown(i >= BM_K0 ? BM_ALL : 0);
#pragma GCC unroll 32
	for (int i = 0; i < BM_BUCKETS; i += 8)
		*(bm_word *)(walk->buckets + i) = 0;
#pragma GCC unroll 32
	for (int i = 0; i < BM_CODE_LINES; i++)
		walk->code_numbers[i] = BM_ALL;
	walk->line_numbers[0] = BM_ALL;
	walk->mxcsr = walk->x87_control = walk->timestamp_counter = bm_make_unknown(BM_ALL);
	walk->end = walk->pending = walk->valid_vectors = walk->x87.is_known = walk->line_count = 0;
	walk->clobber_start = walk->clobber_end = walk->skipped_ip = walk->path.count = 0;
	bm_fill_vector(&walk->vectors[BM_V_UNKNOWN], bm_make_unknown(BM_ALL));
}

/* Sets the status flags and the direction flag from rflags. */
BM_INLINE void bm_walk_set_rflags(struct bm_walk *walk, __u64 rflags)
{
	walk->flags = bm_make_known(bm_convert_rflags(rflags));
	walk->direction_flag = rflags >> BM_RFLAGS_DF_SHIFT & 1;
}

/* Sets the general registers, ip, the flags and the stack snapshot's registers. regs points to a struct
 * pt_regs or a struct user_regs_struct, whose members have the same names. */
#define bm_walk_set_registers(walk, regs)                                                                    \
	do {                                                                                                 \
		struct bm_value *gpr_ = (walk)->scalars;                                                     \
		gpr_[0].bits = (regs)->rax, gpr_[1].bits = (regs)->rcx, gpr_[2].bits = (regs)->rdx,          \
		gpr_[3].bits = (regs)->rbx;                                                                  \
		gpr_[4].bits = (regs)->rsp, gpr_[5].bits = (regs)->rbp, gpr_[6].bits = (regs)->rsi,          \
		gpr_[7].bits = (regs)->rdi;                                                                  \
		gpr_[8].bits = (regs)->r8, gpr_[9].bits = (regs)->r9, gpr_[10].bits = (regs)->r10,           \
		gpr_[11].bits = (regs)->r11;                                                                 \
		gpr_[12].bits = (regs)->r12, gpr_[13].bits = (regs)->r13, gpr_[14].bits = (regs)->r14,       \
		gpr_[15].bits = (regs)->r15;                                                                 \
		(walk)->stack.snapshot.stack_pointer = gpr_[4].bits;                                         \
		(walk)->stack.snapshot.frame_pointer = gpr_[5].bits;                                         \
		(walk)->ip = (regs)->rip;                                                                    \
		bm_walk_set_rflags(walk, (regs)->eflags);                                                    \
	} while (0)

/* Ends the walk unless code_segment selects 64-bit user code. Returns 0 if the walk has ended. */
BM_INLINE int bm_walk_start(struct bm_walk *walk, __u64 code_segment)
{
	return (code_segment & 0xffff) == BM_USER_CS ? 1 : bm_end_walk(walk, BM_END_INSTRUCTION);
}

/* Stores the last IP and the end reason in walk->path. A walk that has not ended counts as timed out. */
BM_INLINE void bm_walk_finish(struct bm_walk *walk)
{
	walk->path.last_ip = walk->ip;
	walk->path.end = (__u16)(walk->end ? walk->end : BM_END_TIME_LIMIT);
}

/* Runs a batch of instructions, and subtracts their cost from walk->fuel. Returns 0 if the walk has ended. */
BM_INLINE int bm_walk_run(struct bm_walk *walk)
{
	int status = bm_walk_run_batch(walk);

	return status == BM_FALLBACK ? bm_walk_step(walk) : status;
}
