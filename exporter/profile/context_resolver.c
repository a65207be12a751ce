#include "exporter/profile/context_resolver.h"

#include "exporter/elf/insn_decoder.h"

constexpr uint64_t CALL_SIZE_MAX = 15;
constexpr uint64_t DECODE_DISTANCE_MAX = 16 << 10; /* in bytes, to find an instruction boundary */
constexpr uint64_t NO_CALL_SITE = BM_ORIGIN_NONE;

struct context_resolver {
	const struct bm_binary_profile *binary;
	const struct bm_branch_counts *counts;
	struct bm_call_contexts *contexts;
	struct bm_decoder decoder;
	struct bm_hash_map call_sites; /* return address to call site plus one */
	struct bm_hash_map kinds;      /* address to enum bm_insn_kind plus one */
	struct bm_hash_map children;   /* hash of a parent and a call site to index */
	bool has_failed;
};

static bool is_call_before(const struct context_resolver *resolver, uint64_t address, uint64_t return_address)
{
	struct bm_insn insn;

	return bm_insn_decode_at(&resolver->decoder, resolver->binary->file, address, &insn) &&
	       insn.kind == BM_INSN_CALL && address + insn.size == return_address;
}

/* Returns the instruction that ends at address, decoding from a known boundary; NO_CALL_SITE if there is no
 * boundary nearby. */
static uint64_t find_previous_insn(const struct context_resolver *resolver, uint64_t address)
{
	const struct bm_rows *ranges = &resolver->counts->ranges;
	const struct bm_function *function =
		bm_functions_find(&resolver->counts->functions, nullptr, address - 1);
	size_t range_count = bm_vec_rank(ranges, range.start, address);
	uint64_t position = MAX(function ? function->start : 0,
				range_count ? ranges->items[range_count - 1].range.start : 0);

	if (!function || address - position > DECODE_DISTANCE_MAX)
		return NO_CALL_SITE;
	for (struct bm_insn insn;
	     bm_insn_decode_at(&resolver->decoder, resolver->binary->file, position, &insn);
	     position += insn.size)
		if (position + insn.size >= address)
			return position;
	return NO_CALL_SITE;
}

/* Several x86-64 calls can end at one address, such as one with and one without a prefix. */
static uint64_t decode_call_site(const struct context_resolver *resolver, uint64_t return_address)
{
	uint64_t site = NO_CALL_SITE;
	unsigned candidate_count = 0;

	for (uint64_t size = MIN(CALL_SIZE_MAX, return_address); size >= 2; size--) {
		if (is_call_before(resolver, return_address - size, return_address)) {
			site = return_address - size;
			candidate_count++;
		}
	}

	uint64_t previous = candidate_count > 1 ? find_previous_insn(resolver, return_address) : NO_CALL_SITE;

	return previous != NO_CALL_SITE && is_call_before(resolver, previous, return_address) ? previous
											      : site;
}

/* Returns the call whose return address has this location, or NO_CALL_SITE. */
static uint64_t find_call_site(struct context_resolver *resolver, uint64_t location)
{
	uint64_t site = bm_hash_map_get(&resolver->call_sites, location);

	if (site)
		return site - 1;

	/* A call that does not return can be the last instruction of a segment. */
	uint64_t last_byte = bm_binary_get_address(resolver->binary, location - 1);

	site = bm_is_internal(last_byte) ? decode_call_site(resolver, last_byte + 1) : NO_CALL_SITE;
	resolver->has_failed |= !bm_hash_map_put(&resolver->call_sites, location, site + 1);
	return site;
}

static enum bm_insn_kind get_insn_kind(struct context_resolver *resolver, uint64_t address)
{
	uint64_t value = bm_hash_map_get(&resolver->kinds, address);
	struct bm_insn insn;

	if (!value) {
		value = 1 + (bm_insn_decode_at(&resolver->decoder, resolver->binary->file, address, &insn)
				     ? insn.kind
				     : BM_INSN_OTHER);
		resolver->has_failed |= !bm_hash_map_put(&resolver->kinds, address, value);
	}
	return (enum bm_insn_kind)(value - 1);
}

static uint32_t push_call_site(struct context_resolver *resolver, uint32_t parent, uint64_t site)
{
	struct bm_call_contexts *contexts = resolver->contexts;
	uint64_t key = bm_hash_u64(site) + parent, index;

	if (site == NO_CALL_SITE)
		return 0;
	if (site == BM_ADDRESS_EXTERNAL && (!parent || contexts->nodes.items[parent].call_site == site))
		return parent;
	for (; (index = bm_hash_map_get(&resolver->children, key)); key++)
		if (contexts->nodes.items[index].parent == parent &&
		    contexts->nodes.items[index].call_site == site)
			return (uint32_t)index;
	index = contexts->nodes.count;
	if (bm_vec_push(&contexts->nodes, (struct bm_call_context){ parent, site }) &&
	    bm_hash_map_put(&resolver->children, key, index))
		return (uint32_t)index;
	resolver->has_failed = true;
	return 0;
}

static uint32_t pop_call_site(const struct context_resolver *resolver, uint32_t index, uint64_t site)
{
	const struct bm_call_context *context = &resolver->contexts->nodes.items[index];

	return index && context->call_site == site ? context->parent : index;
}

/* Returns the context before the branch of step, given the one after it. */
static uint32_t undo_branch(struct context_resolver *resolver, uint32_t index,
			    const struct bm_context_node *step)
{
	uint64_t source = bm_binary_get_address(resolver->binary, step->source);

	/* A branch from another binary is a return if its target follows a call. */
	if (!bm_is_internal(source)) {
		uint64_t site = find_call_site(resolver, step->target);

		return site == NO_CALL_SITE ? index : push_call_site(resolver, index, site);
	}

	enum bm_insn_kind kind = get_insn_kind(resolver, source);

	if (kind == BM_INSN_RETURN)
		return push_call_site(resolver, index,
				      step->target ? find_call_site(resolver, step->target)
						   : BM_ADDRESS_EXTERNAL);
	if (!step->target)
		index = pop_call_site(resolver, index, BM_ADDRESS_EXTERNAL);
	return kind == BM_INSN_CALL ? pop_call_site(resolver, index, source) : index;
}

bool bm_contexts_resolve(const struct bm_binary_profile *binary, const struct bm_branch_counts *counts,
			 const struct bm_context_tree *tree, struct bm_call_contexts *contexts,
			 uint32_t *indices)
{
	struct context_resolver resolver = { .binary = binary, .counts = counts, .contexts = contexts };
	bool can_decode = bm_decoder_init(&resolver.decoder, binary->file);

	resolver.has_failed = !bm_vec_push(&contexts->nodes, (struct bm_call_context){});
	indices[0] = 0;
	for (size_t i = 1; !resolver.has_failed && i < tree->nodes.count; i++) {
		const struct bm_context_node *step = &tree->nodes.items[i];
		uint32_t parent = indices[step->parent];

		if (!can_decode)
			indices[i] = 0;
		else if (step->source)
			indices[i] = undo_branch(&resolver, parent, step);
		else
			indices[i] = push_call_site(&resolver, parent,
						    step->target ? find_call_site(&resolver, step->target)
								 : BM_ADDRESS_EXTERNAL);
	}
	bm_hash_map_free(&resolver.call_sites);
	bm_hash_map_free(&resolver.kinds);
	bm_hash_map_free(&resolver.children);
	return !resolver.has_failed;
}
