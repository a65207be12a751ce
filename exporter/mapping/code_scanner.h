/* code_scanner.h: turns the instructions of a decoded fragment into hashes, tokens and callees. */
#pragma once
#include "exporter/mapping/build.h"
#include "exporter/mapping/similarity/insn_features.h"
#include "exporter/mapping/similarity/tokens.h"

/* The state of one thread for one build. Initialize it with bm_code_scanner_init(). */
struct bm_code_scanner {
	const struct bm_build *build;
	struct bm_feature_reader features;
};

/* Accumulates over calls of bm_code_scanner_run(). Initialize to zero, except for tokens and callees. */
struct bm_scan {
	bm_tokens *tokens;	/* may be NULL */
	bm_indexes *callees;	/* may be NULL; the function that each direct call or tail call goes to */
	bool skips_plain_insns; /* Only callees is needed. */
	uint64_t encoding;	/* a hash of the instructions without the addresses outside their function */
	/* Hashes that do not depend on registers or order: of the shapes, and of all tokens except lines. */
	uint64_t shapes, content;
	uint32_t referenced; /* 1 + the last function whose address is taken, or 0 */
	uint32_t condition;  /* of the last instruction; see struct bm_insn_features */
};

/* Initializes scanner for build, which must outlive it. */
void bm_code_scanner_init(struct bm_code_scanner *scanner, const struct bm_build *build);

/* Adds to scan the instructions that start in [start, end), a part of the fragment at index, which must have
 * byte_flags. Returns false if out of memory. */
[[nodiscard]] bool bm_code_scanner_run(struct bm_code_scanner *scanner, uint32_t index, uint64_t start,
				       uint64_t end, struct bm_scan *scan);
