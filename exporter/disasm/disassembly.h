/* disassembly.h: the instructions and labels that BOLT would find in the requested functions of a binary. */
#pragma once
#include "exporter/elf/eh_frame.h"
#include "exporter/elf/functions.h"
#include "exporter/elf/insn_decoder.h"

/* Flags for one byte of a function. */
enum bm_byte_flag {
	BM_BYTE_KIND_MASK = 7, /* mask for the instruction's enum bm_insn_kind */
	BM_BYTE_INSN = 8,      /* An instruction starts here. */
	BM_BYTE_LABEL = 16,
	BM_BYTE_ENTRY = 32,	    /* a label that is a call target or a landing pad */
	BM_BYTE_EXIT = 64,	    /* a jump that may go to another function */
	BM_BYTE_EDGE_TO_NEXT = 128, /* BOLT allows this jump an edge to a labeled next instruction. */
};

struct bm_function_body {
	uint8_t *byte_flags; /* one per byte; NULL if not requested, a PLT stub, or undecodable */
	bool is_requested, is_decoded;
	bool is_completed;	       /* Its missing counts were inferred; see completion.h. */
	bm_addresses external_targets; /* of its jumps to other functions, and its landing pads */
	bm_addresses taken_addresses;  /* computed by lea or adr */
	bm_addresses indexed_tables;   /* addresses of its absolute jump tables */
	/* Sorted by address; set by bm_disasm_find_jump_targets(). */
	BM_VEC(struct bm_table_target { uint64_t address, table; }) table_targets;
	bool has_indirect_jump;
};

struct bm_disasm {
	const struct bm_elf *file;
	struct bm_decoder decoder;
	const bm_symbols *symbols;
	bm_functions functions; /* name is NULL for a function that is known only from .eh_frame. */
	bm_frames frames;
	struct bm_function_body *bodies; /* one for each function */
};

/* Initializes disasm without decoding anything; the caller calls bm_disasm_close(). file and functions must
 * outlive it. On failure returns -errno (-ENODATA: unsupported architecture or file type) and leaves disasm
 * zeroed. */
[[nodiscard]] int bm_disasm_open(struct bm_disasm *disasm, const struct bm_elf *file,
				 const bm_functions *functions, struct bm_error *err);
/* Frees and zeroes disasm. Accepts a zeroed one. */
void bm_disasm_close(struct bm_disasm *disasm);

/* Requests each function that contains the first key of one of rows. */
void bm_disasm_request_rows(struct bm_disasm *disasm, const struct bm_rows *rows);
/* Decodes the requested functions that are not yet decoded. Fails only with -ENOMEM. */
[[nodiscard]] int bm_disasm_decode(struct bm_disasm *disasm, unsigned threads, struct bm_error *err);

/* Returns the instruction at address in function. Its kind is BM_INSN_OTHER if no instruction starts there;
 * it is an indirect jump if function has no byte_flags. */
struct bm_insn bm_disasm_get_insn(const struct bm_disasm *disasm, const struct bm_function *function,
				  uint64_t address);

/* Returns the function that contains address, or NULL. hint, which may be NULL, is checked first. */
static inline const struct bm_function *
bm_disasm_find_function(const struct bm_disasm *disasm, const struct bm_function *hint, uint64_t address)
{
	return bm_functions_find(&disasm->functions, hint, address);
}

/* Returns the body of function, which must be one of disasm->functions. */
static inline struct bm_function_body *bm_disasm_get_body(const struct bm_disasm *disasm,
							  const struct bm_function *function)
{
	return &disasm->bodies[function - disasm->functions.items];
}

/* Returns the flags of the byte at address in function, or NULL if function is NULL or has no byte_flags. */
static inline uint8_t *bm_disasm_get_flags(const struct bm_disasm *disasm, const struct bm_function *function,
					   uint64_t address)
{
	uint8_t *byte_flags = function ? bm_disasm_get_body(disasm, function)->byte_flags : nullptr;

	return byte_flags ? &byte_flags[address - function->start] : nullptr;
}

/* Returns the flags of the byte at address, or NULL if no function with byte_flags contains it. */
static inline uint8_t *bm_disasm_find_flags(const struct bm_disasm *disasm, uint64_t address)
{
	return bm_disasm_get_flags(disasm, bm_disasm_find_function(disasm, nullptr, address), address);
}
