/* tokens.h: hashed features of code, and the similarity of two sets of them. */
#pragma once
#include "common/util.h"
#include "common/vec.h"

enum bm_token_kind {
	BM_TOKEN_SHAPE,	       /* an operation and its operand types */
	BM_TOKEN_DISPLACEMENT, /* of a memory operand that is not on the stack */
	BM_TOKEN_CONSTANT,
	BM_TOKEN_DATA,	      /* the name of a referenced symbol, or the text of a string */
	BM_TOKEN_CALLEE,      /* a pair of functions */
	BM_TOKEN_CALLEE_NAME, /* without clone suffixes or signature */
	BM_TOKEN_TERMINATOR,  /* the kind and condition of the last instruction */
	BM_TOKEN_SEQUENCE,    /* all shapes, or all features, of a node or function */
	BM_TOKEN_NEIGHBOR,    /* the sequence of an adjacent node */
	BM_TOKEN_LINE,	      /* a source function and a line offset in it */
	BM_TOKEN_WORD,	      /* an identifier in a function's name */
	BM_TOKEN_NAME,	      /* a function's name without clone suffixes or signature */
	BM_TOKEN_KIND_COUNT,
};

constexpr uint32_t BM_TOKEN_KIND_MASK = 15;

/* A token has a hash in its high bits and its kind in its low bits. */
typedef BM_VEC(uint32_t) bm_tokens;

/* Sorted tokens without duplicates: a range of a bm_tokens. */
struct bm_token_set {
	uint32_t first, count;
	uint32_t weight; /* the sum of the weights of the tokens */
};

/* Returns a hash of hash and value that depends on their order. */
static inline uint64_t bm_hash_combine(uint64_t hash, uint64_t value)
{
	hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
	return hash ^ hash >> 29;
}

/* Returns the token of this kind for value. */
static inline uint32_t bm_make_token(enum bm_token_kind kind, uint64_t value)
{
	return ((uint32_t)((value + 1) * UINT64_C(0xbf58476d1ce4e5b9) >> 32) & ~BM_TOKEN_KIND_MASK) | kind;
}

/* Sorts the tokens from index first on, removes their duplicates and returns them as a set. */
struct bm_token_set bm_tokens_close_set(bm_tokens *tokens, size_t first);

/* Returns the weighted Dice coefficient, from 0 to 1, of the set a in a_tokens and the set b in b_tokens. */
float bm_tokens_compare(const bm_tokens *a_tokens, struct bm_token_set a, const bm_tokens *b_tokens,
			struct bm_token_set b);
