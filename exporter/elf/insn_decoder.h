/* insn_decoder.h: decodes the length and control-flow effect of x86-64 and AArch64 instructions. */
#pragma once
#include "exporter/elf/elf_file.h"

#include <Zydis/Decoder.h>

/* Kinds >= BM_INSN_CONDITIONAL end a basic block, and kinds >= BM_INSN_JUMP never fall through. */
enum bm_insn_kind {
	BM_INSN_OTHER,
	BM_INSN_NOP,
	BM_INSN_CALL,
	BM_INSN_CONDITIONAL,
	BM_INSN_JUMP,
	BM_INSN_RETURN,
	BM_INSN_TRAP,
};

struct bm_insn {
	enum bm_insn_kind kind;
	uint8_t size;
	uint8_t opcode_size; /* x86-64: the bytes before the displacement and immediates; 0 if unknown */
	bool is_direct;	     /* a call or jump to operand */
	bool takes_address;  /* It computes operand without a memory access. */
	bool is_indexed;     /* a jump through the table of addresses at operand */
	uint64_t operand;    /* the address that the instruction references, or 0 */
};

/* A decoder may be shared between threads. */
struct bm_decoder {
	bool is_x86;
	ZydisDecoder zydis;
	struct bm_decode_cache *cache; /* or NULL */
};

/* Initializes decoder for file's architecture, without allocating. Returns false unless that is x86-64 or
 * AArch64. */
[[nodiscard]] bool bm_decoder_init(struct bm_decoder *decoder, const struct bm_elf *file);

/* Allocates a decode cache, which is worthwhile from a few thousand instructions. The caller must then call
 * bm_decoder_free(). Returns false if out of memory. */
[[nodiscard]] bool bm_decoder_enable_cache(struct bm_decoder *decoder);
/* Frees the cache of decoder. Accepts a zeroed decoder. */
void bm_decoder_free(struct bm_decoder *decoder);

/* Decodes into *insn the first instruction in the size bytes at code, whose link-time address is address.
 * Returns false if it is invalid or truncated. */
bool bm_insn_decode(const struct bm_decoder *decoder, const uint8_t *code, size_t size, uint64_t address,
		    struct bm_insn *insn);
/* Decodes into *insn the instruction at address in file. Returns false if it is invalid or not in file. */
bool bm_insn_decode_at(const struct bm_decoder *decoder, const struct bm_elf *file, uint64_t address,
		       struct bm_insn *insn);

/* Returns whether insn is a branch that can go to target. A target of 0 means any external address. */
static inline bool bm_insn_may_reach(const struct bm_insn *insn, uint64_t target)
{
	return insn->kind >= BM_INSN_CALL && insn->kind <= BM_INSN_RETURN &&
	       (!insn->is_direct || !target || insn->operand == target);
}
