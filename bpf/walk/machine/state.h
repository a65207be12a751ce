/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* state.h: a walk's private copy of a thread's state. Each bit is either known or unknown. */
#pragma once
#include "bpf/walk/machine/decode_trie.h"
#include "bpf/walk/machine/stack_snapshot.h"

#define BM_ALL (~0ull)

/* A bit of the field bits is meaningless if it is set in the mask unknown. */
struct bm_value {
	__u64 bits, unknown;
};

/* The bit index of each flag is that of the condition code that tests it, divided by 2. */
enum {
	BM_OF = 1 << 0,
	BM_CF = 1 << 1,
	BM_ZF = 1 << 2,
	BM_SF = 1 << 4,
	BM_PF = 1 << 5,
	BM_FLAGS = BM_OF | BM_CF | BM_ZF | BM_SF | BM_PF,
};

enum {
	BM_MXCSR_STATUS = 0x3f,
	BM_MXCSR_CONTROL = 0xffc0,
	BM_MXCSR_DAZ_SHIFT = 6,
	BM_MXCSR_MASKS_SHIFT = 7,
	BM_MXCSR_ROUNDING_SHIFT = 13,
	BM_MXCSR_FTZ_SHIFT = 15,
};

enum {
	BM_LINE_SIZE = 128, /* bytes of memory fetched at once */
	BM_LINES = 256,
	BM_BUCKETS = 256,
	BM_CODE_LINE_SIZE = 256,
	BM_CODE_LINES = 32,
	BM_RECENT_OFFSETS = 2048,
	BM_VECTOR_SIZE = 64,
};

/* Declares a byte array with an unknown mask. 8 bytes of padding allow a word access at any offset. */
#define BM_BYTES(name, size)                                                                                 \
	struct name {                                                                                        \
		_Alignas(8) __u8 bits[(size) + 8];                                                           \
		__u8 unknown[(size) + 8];                                                                    \
	}
BM_BYTES(bm_memory_line, BM_LINE_SIZE);
BM_BYTES(bm_vector, BM_VECTOR_SIZE);

/* Returns the word at the byte offset of an object that BM_BYTES() declares. */
#define bm_get_word(bytes, offset)                                                                           \
	((struct bm_value){ *(bm_unaligned_word *)((bytes)->bits + (offset)),                                \
			    *(bm_unaligned_word *)((bytes)->unknown + (offset)) })
/* Sets the word at the byte offset of an object that BM_BYTES() declares. */
#define bm_set_word(bytes, offset, value)                                                                    \
	(*(bm_unaligned_word *)((bytes)->bits + (offset)) = (value).bits,                                    \
	 *(bm_unaligned_word *)((bytes)->unknown + (offset)) = (value).unknown)

/* The operation whose flags have not been computed yet. */
enum {
	BM_PENDING_NONE,
	BM_PENDING_DIFFERENCE,
	BM_PENDING_SUM
};

/* A finite floating-point number. high:low is the significand, whose top bit has the weight 2^exponent. */
struct bm_soft_float {
	__u64 high, low;
	__s64 exponent;
	__u64 negative;
};

/* The state of one floating-point instruction. */
struct bm_float_unit {
	__u64 operands[4];
	struct bm_soft_float numbers[4];
	__u64 result;
	__u32 rounding; /* enum bm_rounding, below BM_ROUND_EXPLICIT */
	__u32 flushes_operands, flushes_results;
	/* Sets of enum bm_float_event: those of the current element, those of all elements with known
	 * results, and those that make a result unknown. */
	__u32 events, all_events, unknown_events;
	__u32 known_count; /* of result elements */
};

enum {
	BM_X87_BIAS = 0x3fff,
	BM_X87_EXPONENT_MAX = 0x7fff,
	BM_X87_SIGN_SHIFT = 15,
	BM_X87_EXCEPTION_MASKS = 0x3f, /* control word fields */
	BM_X87_PRECISION_SHIFT = 8,
	BM_X87_ROUNDING_SHIFT = 10,
	BM_X87_C0 = 1 << 8, /* status word fields */
	BM_X87_C1 = 1 << 9,
	BM_X87_C2 = 1 << 10,
	BM_X87_C3 = 1 << 14,
	BM_X87_CONDITIONS = BM_X87_C0 | BM_X87_C1 | BM_X87_C2 | BM_X87_C3,
	BM_X87_TOP_SHIFT = 11,
};

/* An 80-bit extended-precision number. */
struct bm_float80 {
	__u64 significand, sign_exponent;
};

struct bm_x87_stack {
	struct bm_float80 registers[8]; /* ST(i) is at (top + i) % 8. */
	struct bm_float80 operand;	/* of the current instruction */
	struct bm_value conditions;	/* C0 to C3, at their positions in the status word */
	__u32 top, occupied;		/* occupied has a bit for each physical register. */
	__u32 is_known;
};

struct bm_walk {
	__u64 ip;
	__u32 end;	       /* enum bm_walk_end */
	struct bm_value flags; /* stale unless pending is BM_PENDING_NONE */
	__u32 pending, pending_padding;
	__u64 pending_x, pending_y; /* shifted left by pending_padding; for a sum, y is negated */
	struct bm_value scalars[BM_SCALARS];
	__u64 fs_base;
	/* bm_walk_reset() marks mxcsr, x87_control and timestamp_counter as unknown. A host may set them. */
	struct bm_value mxcsr, x87_control;
	struct bm_value timestamp_counter; /* the result of every RDTSC in the walk */
	__u32 direction_flag;		   /* DF */
	__s32 fuel;			   /* approximate number of micro-ops until the next clock read */
	/* In ns, for a host that limits the time of a walk. A walk after prefetch_time has cold caches. */
	__u64 start_time, timeout, max_timeout, prefetch_time;

	/* Temporaries that the subprograms of one micro-op share. */
	struct bm_uop uop;
	struct bm_value x, y, result;
	__u64 copied_bytes;
	struct bm_float_unit float_unit;
	struct bm_x87_stack x87;

	__u32 valid_vectors; /* A vector register whose bit is clear is entirely unknown. */
	__u32 line_count;
	__u64 skipped_ip;			       /* of the latest packed arithmetic that was skipped */
	__u64 clobber_start, clobber_end;	       /* a large store, which is unknown */
	__u8 buckets[BM_BUCKETS], next_line[BM_LINES]; /* hash chains; index 0 terminates a chain */
	__u64 line_numbers[BM_LINES];
	__u32 recent_offsets[BM_RECENT_OFFSETS]; /* byte offsets in the decode trie that recent walks have
						    read */
	__u64 code_numbers[BM_CODE_LINES];
	__u8 code[BM_CODE_LINES][BM_CODE_LINE_SIZE + BM_CODE_PADDING];
	struct bm_vector vectors[BM_VECTOR_SLOTS];
	struct bm_memory_line lines[BM_LINES];

	__u64 headroom[8]; /* lets a host prepend a record header to path without a copy */
	struct bm_walk_path path;
	struct bm_walk_stack stack; /* directly follows path, so that a record can include both */
};

/* Ends the walk for reason, an enum bm_walk_end. Returns 0, the result that reports an ended walk. */
BM_INLINE int bm_end_walk(struct bm_walk *walk, __u32 reason)
{
	walk->end = reason;
	return 0;
}

/* Returns the register ST(index). */
BM_INLINE struct bm_float80 *bm_get_x87_register(struct bm_walk *walk, __u64 index)
{
	return &walk->x87.registers[bm_wrap_index(walk->x87.top + index, 8)];
}
