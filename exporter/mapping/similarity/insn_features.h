/* insn_features.h: the properties of an x86-64 or AArch64 instruction that survive a new build. */
#pragma once
#include "exporter/elf/insn_decoder.h"

struct bm_insn_features {
	uint64_t encoding; /* a hash of its bytes, without addresses */
	/* Its operation and operand types. 0 for what register allocation adds: copies and stack accesses. */
	uint32_t shape;
	/* Of a conditional branch. The conditions of a branch and of its inverse differ in bit 0. */
	uint32_t condition;
	bool has_constant;
	uint64_t constant, displacement; /* Neither is an address or a stack offset. */
	uint64_t reference;		 /* the address of the data or function that it uses, or 0 */
};

constexpr int BM_FORM_CACHE_BITS = 11;
constexpr int BM_AARCH64_REGISTER_COUNT = 32;

/* The state of one thread. Initialize to zero, except for decoder and file. */
struct bm_feature_reader {
	const struct bm_decoder *decoder;
	const struct bm_elf *file;
	uint64_t pages[BM_AARCH64_REGISTER_COUNT]; /* the result of an adrp in each register, or 0 */
	/* What Zydis found for recent opcode bytes. */
	struct bm_x86_form {
		uint64_t opcode_hash;
		uint32_t shape;
		uint8_t condition, displacement_size;
		bool uses_stack;
	} forms[1 << BM_FORM_CACHE_BITS];
};

/* Returns the features of insn, whose bytes are at code and whose address is address. Pass the instructions
 * of a function in address order, after zeroing reader->pages. */
struct bm_insn_features bm_insn_read_features(struct bm_feature_reader *reader, const struct bm_insn *insn,
					      const uint8_t *code, uint64_t address);
