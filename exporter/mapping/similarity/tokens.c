#include "exporter/mapping/similarity/tokens.h"

constexpr size_t INSERTION_SORT_COUNT_MAX = 48;

/* How much a shared token of each kind says about two pieces of code. */
static const uint8_t weights[BM_TOKEN_KIND_MASK + 1] = {
	[BM_TOKEN_SHAPE] = 2,	   [BM_TOKEN_DISPLACEMENT] = 3, [BM_TOKEN_CONSTANT] = 4,
	[BM_TOKEN_DATA] = 10,	   [BM_TOKEN_CALLEE] = 10,	[BM_TOKEN_CALLEE_NAME] = 10,
	[BM_TOKEN_TERMINATOR] = 3, [BM_TOKEN_SEQUENCE] = 2,	[BM_TOKEN_NEIGHBOR] = 2,
	[BM_TOKEN_LINE] = 2,	   [BM_TOKEN_WORD] = 6,		[BM_TOKEN_NAME] = 30,
};

static int compare_tokens(const void *left, const void *right)
{
	return bm_compare_u64(*(const uint32_t *)left, *(const uint32_t *)right);
}

/* Most sets are those of basic blocks, for which qsort() takes several times as long. */
static void sort_tokens(uint32_t *items, size_t count)
{
	if (count > INSERTION_SORT_COUNT_MAX) {
		qsort(items, count, sizeof(*items), compare_tokens);
		return;
	}
	for (size_t i = 1; i < count; i++) {
		uint32_t token = items[i];
		size_t index = i;

		for (; index && items[index - 1] > token; index--)
			items[index] = items[index - 1];
		items[index] = token;
	}
}

struct bm_token_set bm_tokens_close_set(bm_tokens *tokens, size_t first)
{
	struct bm_token_set set = { .first = (uint32_t)first };

	if (first == tokens->count)
		return set;

	uint32_t *items = tokens->items + first;

	sort_tokens(items, tokens->count - first);
	for (size_t i = 0; i < tokens->count - first; i++) {
		if (set.count && items[set.count - 1] == items[i])
			continue;
		/* An edit shifts the lines after it, so a line that is not shared is no evidence. */
		set.weight += (items[i] & BM_TOKEN_KIND_MASK) == BM_TOKEN_LINE
				      ? 0
				      : weights[items[i] & BM_TOKEN_KIND_MASK];
		items[set.count++] = items[i];
	}
	tokens->count = first + set.count;
	return set;
}

float bm_tokens_compare(const bm_tokens *a_tokens, struct bm_token_set a, const bm_tokens *b_tokens,
			struct bm_token_set b)
{
	uint32_t shared_weight = 0;

	if (a.weight && a.weight == b.weight && a.count == b.count &&
	    !memcmp(&a_tokens->items[a.first], &b_tokens->items[b.first], a.count * sizeof(uint32_t)))
		return 1;
	for (uint32_t i = 0, j = 0; i < a.count && j < b.count;) {
		uint32_t left = a_tokens->items[a.first + i], right = b_tokens->items[b.first + j];

		shared_weight += weights[left & BM_TOKEN_KIND_MASK] & -(uint32_t)(left == right);
		i += left <= right;
		j += right <= left;
	}
	return shared_weight ? MIN(2 * (float)shared_weight / (float)(a.weight + b.weight), 1) : 0;
}
