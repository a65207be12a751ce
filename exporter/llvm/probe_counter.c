#include "exporter/llvm/probe_counter.h"

struct probe_counter {
	struct bm_profile_tree *tree;
	const struct bm_address_counts *counts;
	uint64_t *site_counts;
	uint32_t *frame_roots, *frame_nodes;
	bool *is_sampled; /* for each name of a top-level function */
};

static bool starts_block(const uint8_t *flags, bool follows_branch)
{
	return *flags & BM_BYTE_INSN && (follows_branch || *flags & BM_BYTE_LABEL);
}

/* Gives the sites in [start, end) the IP samples of the most frequent instruction there. */
static void count_block(struct probe_counter *counter, uint64_t start, uint64_t end)
{
	const struct bm_llvm_code_map *map = counter->tree->map;
	struct bm_rows samples = bm_rows_find_range(&counter->counts->samples, start, end);
	uint64_t count = 0;

	bm_vec_each(sample, &samples)
		count = MAX(count, sample->count);
	for (size_t i = bm_code_map_find_site(map, start);
	     i < map->sites.count && map->sites.items[i].address < end; i++)
		counter->site_counts[i] = count;
}

/* A probe is at one instruction, but represents its basic block. */
static void count_samples(struct probe_counter *counter)
{
	const struct bm_disasm *disasm = &counter->counts->disasm;

	bm_vec_each(function, &disasm->functions) {
		const uint8_t *flags = bm_disasm_get_flags(disasm, function, function->start);
		uint64_t block_start = function->start;
		bool follows_branch = false;

		if (!flags)
			continue;
		for (uint64_t address = function->start; address < function->end; address++, flags++) {
			if (starts_block(flags, follows_branch)) {
				count_block(counter, block_start, address);
				block_start = address;
			}
			if (*flags & BM_BYTE_INSN)
				follows_branch = (*flags & BM_BYTE_KIND_MASK) >= BM_INSN_CONDITIONAL;
		}
		count_block(counter, block_start, function->end);
	}
}

static int count_ranges(struct probe_counter *counter, unsigned threads, struct bm_error *err)
{
	const struct bm_llvm_code_map *map = counter->tree->map;
	struct bm_rows steps;
	int rc = bm_address_counts_build_steps(counter->counts, threads, &steps, err);

	for (size_t i = 0, step = 0; !rc && i < map->sites.count; i++) {
		while (step < steps.count && steps.items[step].site.address <= map->sites.items[i].address)
			step++;
		counter->site_counts[i] = step ? steps.items[step - 1].count : 0;
	}
	bm_rows_free(&steps);
	return rc;
}

/* Returns the node of frame; BM_LLVM_NONE if its function is not sampled. */
static uint32_t add_frame_node(struct probe_counter *counter, uint32_t index)
{
	const struct bm_code_frame *frame = &counter->tree->map->frames.items[index];

	if (!counter->is_sampled[counter->frame_roots[index]])
		return BM_LLVM_NONE;
	if (!counter->frame_nodes[index])
		counter->frame_nodes[index] = bm_tree_add_child(
			counter->tree,
			frame->parent == BM_LLVM_NONE ? BM_TREE_ROOT : add_frame_node(counter, frame->parent),
			frame->call_location, frame->name);
	return counter->frame_nodes[index];
}

static void fill_tree(struct probe_counter *counter)
{
	struct bm_profile_tree *tree = counter->tree;
	const struct bm_llvm_code_map *map = tree->map;

	for (size_t i = 0; i < map->frames.count; i++) {
		const struct bm_code_frame *frame = &map->frames.items[i];

		counter->frame_roots[i] =
			frame->parent == BM_LLVM_NONE ? frame->name : counter->frame_roots[frame->parent];
	}
	for (size_t i = 0; i < map->sites.count; i++)
		counter->is_sampled[counter->frame_roots[map->sites.items[i].frame]] |=
			counter->site_counts[i] > 0;
	for (size_t i = 0; i < map->sites.count; i++) {
		const struct bm_code_site *site = &map->sites.items[i];
		uint32_t node = add_frame_node(counter, site->frame);

		if (node == BM_LLVM_NONE)
			continue;
		bm_tree_add_count(tree, node, site->location, BM_RECORD_COUNT, counter->site_counts[i]);
		bm_add_count(&tree->nodes.items[node].total, counter->site_counts[i]);
		if (bm_code_is_entry_probe(site))
			bm_add_count(&tree->nodes.items[node].entry_count, counter->site_counts[i]);
	}
	bm_vec_each(branch, &counter->counts->branches) {
		uint32_t callee = bm_code_map_get_callee(map, branch->branch.target);
		const struct bm_code_site *site =
			callee == BM_LLVM_NONE ? nullptr : bm_code_map_find_call(map, branch->branch.source);
		uint32_t node = site ? add_frame_node(counter, site->frame) : BM_LLVM_NONE;

		if (node != BM_LLVM_NONE)
			bm_tree_add_count(tree, node, site->location, callee, branch->count);
	}
}

int bm_probes_count(struct bm_profile_tree *tree, const struct bm_address_counts *counts, unsigned threads,
		    struct bm_error *err)
{
	const struct bm_llvm_code_map *map = tree->map;
	struct probe_counter counter = { tree,
					 counts,
					 calloc(map->sites.count + 1, sizeof(*counter.site_counts)),
					 calloc(map->frames.count + 1, sizeof(*counter.frame_roots)),
					 calloc(map->frames.count + 1, sizeof(*counter.frame_nodes)),
					 calloc(map->names.count + 1, sizeof(*counter.is_sampled)) };
	int rc = counter.site_counts && counter.frame_roots && counter.frame_nodes && counter.is_sampled
			 ? 0
			 : bm_fail_memory(err);

	if (!rc && counts->ranges.count)
		rc = count_ranges(&counter, threads, err);
	else if (!rc)
		count_samples(&counter);
	if (!rc)
		fill_tree(&counter);
	free(counter.site_counts);
	free(counter.frame_roots);
	free(counter.frame_nodes);
	free(counter.is_sampled);
	return !rc && tree->has_failed ? bm_fail_memory(err) : rc;
}
