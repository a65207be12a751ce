#include "exporter/inference/graph.h"

#include "exporter/disasm/jump_targets.h"

struct graph_builder {
	struct bm_function_graph *graph;
	const struct bm_disasm *disasm;
	const struct bm_function *function;
	uint8_t *byte_flags;
	struct bm_measurements rows; /* of this function */
	size_t indirect_jump_count;
};

bool bm_measurements_index_incoming(struct bm_measurements *measured, const struct bm_disasm *disasm,
				    unsigned threads)
{
	const struct bm_function *source = nullptr;

	if (!bm_rows_init(&measured->incoming, measured->branches.count))
		return false;
	bm_vec_each(row, &measured->branches) {
		source = bm_disasm_find_function(disasm, source, row->branch.source);
		if (row->branch.target && !bm_function_contains(source, row->branch.target))
			bm_append_row(&measured->incoming, .key = { row->branch.target, row->branch.source },
				      .count = row->count);
	}
	bm_rows_combine(&measured->incoming, threads);
	return true;
}

struct bm_graph_block *bm_graph_find_block(const struct bm_function_graph *graph, uint64_t address)
{
	size_t end = bm_vec_rank(&graph->blocks, start, address + 1);

	return end && address <= graph->blocks.items[end - 1].last ? &graph->blocks.items[end - 1] : nullptr;
}

static struct bm_graph_block *find_block_starting_at(const struct graph_builder *builder, uint64_t address)
{
	struct bm_graph_block *block = bm_graph_find_block(builder->graph, address);

	return block && block->start == address ? block : nullptr;
}

static uint32_t get_index(const struct graph_builder *builder, const struct bm_graph_block *block)
{
	return block ? (uint32_t)(block - builder->graph->blocks.items) : BM_FLOW_EXTERNAL;
}

/* Adds row->count to the match or the mismatch count, and returns is_match. */
static bool count_match(const struct graph_builder *builder, const struct bm_row *row, bool is_match)
{
	*(is_match ? &builder->graph->match_count : &builder->graph->mismatch_count) += (double)row->count;
	return is_match;
}

/* Writes only the flags that change, so that threads can build graphs of a labeled function at once. */
static void label_targets(const struct bm_function *function, uint8_t *byte_flags, const struct bm_rows *rows,
			  size_t key_index)
{
	struct bm_rows own_rows = bm_function_get_rows(function, rows);

	bm_vec_each(row, &own_rows) {
		uint64_t address = row->key[key_index];

		if (bm_function_contains(function, address) &&
		    !(byte_flags[address - function->start] & BM_BYTE_LABEL))
			byte_flags[address - function->start] |= BM_BYTE_LABEL;
	}
}

void bm_graph_label_targets(const struct bm_disasm *disasm, const struct bm_function *function,
			    const struct bm_measurements *measured)
{
	uint8_t *byte_flags = bm_disasm_get_body(disasm, function)->byte_flags;

	label_targets(function, byte_flags, &measured->branches, 1);
	label_targets(function, byte_flags, &measured->incoming, 0);
}

static bool split_blocks(struct graph_builder *builder)
{
	struct bm_function_graph *graph = builder->graph;
	struct bm_graph_block *block = nullptr;

	for (uint64_t address = builder->function->start; address < builder->function->end; address++) {
		uint8_t flags = builder->byte_flags[address - builder->function->start];

		if (!(flags & BM_BYTE_INSN))
			continue;
		if (!block || flags & BM_BYTE_LABEL || block->kind >= BM_INSN_CALL) {
			if (!bm_vec_push(&graph->blocks, (struct bm_graph_block){ .start = address }))
				return false;
			block = &graph->blocks.items[graph->blocks.count - 1];
		}
		block->last = address;
		block->kind = flags & BM_BYTE_KIND_MASK;
		block->insn_count++;
		builder->indirect_jump_count +=
			block->kind == BM_INSN_JUMP && flags & BM_BYTE_EXIT &&
			!bm_disasm_get_insn(builder->disasm, builder->function, address).is_direct;
	}
	return true;
}

static bool is_noreturn_call(const struct bm_disasm *disasm, const struct bm_insn *call)
{
	static const char *const names[] = {
		"abort",	 "exit",	"_exit",	 "__assert_fail",  "__stack_chk_fail",
		"__cxa_throw",	 "longjmp",	"__cxa_rethrow", "_Unwind_Resume", "_ZSt9terminatev",
		"__longjmp_chk", "pthread_exit"
	};
	auto callee = call->is_direct ? bm_disasm_find_function(disasm, nullptr, call->operand) : nullptr;
	const char *name = callee ? callee->name : nullptr;

	for (size_t i = 0; name && i < BM_COUNT(names); i++) {
		size_t length = strlen(names[i]);

		if (*name == *names[i] && !strncmp(name, names[i], length) &&
		    (!name[length] || name[length] == '@'))
			return true;
	}
	return false;
}

static bool add_edge(struct graph_builder *builder, struct bm_graph_block *source, struct bm_graph_edge edge)
{
	edge.source = get_index(builder, source);
	if (source)
		source->edge_count++;
	return bm_vec_push(&builder->graph->edges, edge);
}

static bool add_branch_edge(struct graph_builder *builder, struct bm_graph_block *source, uint64_t address,
			    uint64_t count)
{
	uint32_t target = get_index(builder, find_block_starting_at(builder, address));

	struct bm_graph_edge edge = {
		.target = target, .is_branch = true, .address = address, .count = count
	};

	edge.is_to_fragment =
		target == BM_FLOW_EXTERNAL && source->kind == BM_INSN_CONDITIONAL &&
		bm_function_is_fragment(bm_disasm_find_function(builder->disasm, nullptr, address));
	return add_edge(builder, source, edge);
}

/* Adds an edge for each target of jump's table that is not in taken. */
static bool add_table_edges(struct graph_builder *builder, struct bm_graph_block *jump,
			    const struct bm_rows *taken)
{
	auto targets = &bm_disasm_get_body(builder->disasm, builder->function)->table_targets;
	bool is_only_jump = builder->indirect_jump_count == 1;
	uint64_t table = is_only_jump || !targets->count
				 ? 0
				 : bm_disasm_find_table(builder->disasm, builder->function, jump->last);
	uint64_t previous = 0;

	for (size_t i = 0; (is_only_jump || table) && i < targets->count; i++) {
		uint64_t address = targets->items[i].address;

		if (address == previous || (table && targets->items[i].table != table))
			continue;

		size_t index = bm_vec_rank(taken, branch.target, address);

		if ((index == taken->count || taken->items[index].branch.target != address) &&
		    !add_branch_edge(builder, jump, address, 0))
			return false;
		previous = address;
	}
	return true;
}

/* taken has the measured branches whose source lies in block. */
static bool add_outgoing_edges(struct graph_builder *builder, struct bm_graph_block *block,
			       const struct bm_rows *taken)
{
	struct bm_function_graph *graph = builder->graph;
	struct bm_insn insn = { .kind = block->kind };
	uint32_t index = get_index(builder, block);
	bool is_last = index + 1 == graph->blocks.count, ok = true;

	if (block->kind >= BM_INSN_CALL)
		insn = bm_disasm_get_insn(builder->disasm, builder->function, block->last);
	block->direct_target = insn.is_direct ? insn.operand : 0;
	block->first_edge = (uint32_t)graph->edges.count;
	block->is_fatal =
		block->kind == BM_INSN_TRAP ||
		(block->kind == BM_INSN_CALL && (is_last || is_noreturn_call(builder->disasm, &insn)));
	block->falls_through = block->kind <= BM_INSN_CONDITIONAL && !block->is_fatal && !is_last;
	if (block->falls_through)
		ok = add_edge(builder, block,
			      (struct bm_graph_edge){ .target = index + 1, .address = block[1].start });
	bm_vec_each(row, taken) {
		bool is_last_insn = row->branch.source == block->last;

		if (!count_match(builder, row, is_last_insn && bm_insn_may_reach(&insn, row->branch.target)))
			continue;
		bm_add_count(&block->taken_count, row->count);
		bm_add_count(&block->mispredictions, row->mispredictions);
		if (block->kind == BM_INSN_JUMP && !insn.is_direct)
			ok = ok && add_branch_edge(builder, block, row->branch.target, row->count);
	}
	if (block->kind == BM_INSN_RETURN ||
	    (insn.is_direct && (block->kind == BM_INSN_JUMP || block->kind == BM_INSN_CONDITIONAL)))
		ok = ok &&
		     add_branch_edge(builder, block, insn.is_direct ? insn.operand : 0, block->taken_count);
	else if (block->kind == BM_INSN_JUMP)
		ok = ok && add_table_edges(builder, block, taken);
	return ok && (block->edge_count ||
		      add_edge(builder, block, (struct bm_graph_edge){ .target = BM_FLOW_EXTERNAL }));
}

static bool add_block_edges(struct graph_builder *builder)
{
	struct bm_function_graph *graph = builder->graph;
	struct bm_rows remaining = builder->rows.branches;

	for (size_t b = 0; b < graph->blocks.count; b++) {
		uint64_t end = b + 1 < graph->blocks.count ? graph->blocks.items[b + 1].start : UINT64_MAX;
		struct bm_rows taken = remaining;

		for (taken.count = 0; remaining.count && remaining.items->branch.source < end;
		     remaining.count--) {
			remaining.items++;
			taken.count++;
		}
		if (!add_outgoing_edges(builder, &graph->blocks.items[b], &taken))
			return false;
	}
	graph->first_entry = (uint32_t)graph->edges.count;
	bm_vec_each(edge, &graph->edges)
		if (edge->target != BM_FLOW_EXTERNAL)
			bm_add_count(&graph->blocks.items[edge->target].incoming_count, edge->count);
	return true;
}

static enum bm_insn_kind get_insn_kind(const struct graph_builder *builder, uint64_t address)
{
	return builder->byte_flags[address - builder->function->start] & BM_BYTE_KIND_MASK;
}

/* Returns whether a branch from source to block is the return from the call before block. */
static bool is_return(const struct graph_builder *builder, uint64_t source,
		      const struct bm_graph_block *block)
{
	return block > builder->graph->blocks.items && block[-1].kind == BM_INSN_CALL &&
	       block[-1].falls_through &&
	       (!bm_function_contains(builder->function, source) ||
		get_insn_kind(builder, source) == BM_INSN_RETURN);
}

static bool add_entry(struct graph_builder *builder, const struct bm_graph_block *block, uint64_t count)
{
	struct bm_function_graph *graph = builder->graph;
	uint32_t target = get_index(builder, block);
	struct bm_graph_edge *entry =
		&graph->edges.items[target ? graph->edges.count - 1 : graph->first_entry];
	struct bm_graph_edge edge = { .target = target, .address = block->start, .count = count };

	if (entry->target != target)
		return add_edge(builder, nullptr, edge);
	bm_add_count(&entry->count, count);
	return true;
}

/* Counts a call, a return, or a jump from another function. */
static bool add_incoming(struct graph_builder *builder, uint64_t source, uint64_t target, uint64_t count)
{
	struct bm_graph_block *block = find_block_starting_at(builder, target);

	if (!block)
		return true;
	bm_add_count(&block->incoming_count, count);
	if (!is_return(builder, source, block))
		return add_entry(builder, block, count);
	bm_add_count(&builder->graph->edges.items[block[-1].first_edge].count, count);
	return true;
}

static bool add_incoming_branches(struct graph_builder *builder, const struct bm_rows *extra_entries)
{
	bool ok = add_edge(builder, nullptr,
			   (struct bm_graph_edge){ .address = builder->graph->blocks.items->start });

	bm_vec_each(row, &builder->rows.incoming)
		ok = ok && add_incoming(builder, row->incoming.source, row->incoming.target, row->count);
	bm_vec_each(row, &builder->rows.branches) {
		enum bm_insn_kind kind = get_insn_kind(builder, row->branch.source);

		if ((kind == BM_INSN_CALL || kind == BM_INSN_RETURN) &&
		    bm_function_contains(builder->function, row->branch.target))
			ok = ok && add_incoming(builder, row->branch.source, row->branch.target, row->count);
	}
	bm_vec_each(entry, extra_entries) {
		const struct bm_graph_block *block = find_block_starting_at(builder, entry->site.address);

		ok = ok && (!block || add_entry(builder, block, 0));
	}
	return ok;
}

static void add_ranges(struct graph_builder *builder)
{
	struct bm_function_graph *graph = builder->graph;
	struct bm_graph_block *limit = nullptr; /* the last block that a range from first can reach */
	uint64_t open_count = 0;

	bm_vec_each(row, &builder->rows.ranges) {
		struct bm_graph_block *first = find_block_starting_at(builder, row->range.start);
		struct bm_graph_block *last = bm_graph_find_block(graph, row->range.end);

		if (first && (!limit || first > limit))
			for (limit = first; bm_block_continues_range(limit);)
				limit++;
		if (!count_match(builder, row, first && last && first <= last && last <= limit))
			continue;
		bm_add_count(&first->range_start_count, row->count);
		bm_add_count(&last->range_end_count, row->count);
		if (is_return(builder, row->range.source, first))
			bm_add_count(&first->return_range_count, row->count);
	}
	bm_vec_each(block, &graph->blocks) {
		block->range_count = bm_add_sat(open_count, block->range_start_count);
		open_count = block->range_count - MIN(block->range_count, block->range_end_count);
		if (bm_block_continues_range(block))
			graph->edges.items[block->first_edge].count = open_count;
		else
			open_count = 0;
	}
}

bool bm_graph_build(struct bm_function_graph *graph, const struct bm_disasm *disasm,
		    const struct bm_function *function, const struct bm_measurements *measured,
		    const struct bm_rows *extra_entries)
{
	struct graph_builder builder = {
		.graph = graph,
		.disasm = disasm,
		.function = function,
		.byte_flags = bm_disasm_get_body(disasm, function)->byte_flags,
		.rows = { bm_function_get_rows(function, &measured->branches),
			  bm_function_get_rows(function, &measured->incoming),
			  bm_function_get_rows(function, &measured->ranges),
			  bm_function_get_rows(function, &measured->samples),
			  bm_function_get_rows(function, &measured->not_taken) },
	};

	graph->blocks.count = graph->edges.count = graph->first_entry = 0;
	graph->match_count = graph->mismatch_count = 0;
	bm_graph_label_targets(disasm, function, &builder.rows);
	label_targets(function, builder.byte_flags, extra_entries, 0);
	if (!split_blocks(&builder))
		return false;
	if (!graph->blocks.count)
		return true;
	if (!add_block_edges(&builder) || !add_incoming_branches(&builder, extra_entries))
		return false;
	add_ranges(&builder);
	bm_vec_each(sample, &builder.rows.samples) {
		struct bm_graph_block *block = bm_graph_find_block(graph, sample->site.address);
		uint8_t flags = builder.byte_flags[sample->site.address - function->start];

		if (count_match(&builder, sample, block && flags & BM_BYTE_INSN))
			bm_add_count(&block->sample_count, sample->count);
	}
	bm_vec_each(row, &builder.rows.not_taken) {
		struct bm_graph_block *block = bm_graph_find_block(graph, row->branch.source);
		bool is_last_insn = block && block->last == row->branch.source;

		if (count_match(&builder, row, is_last_insn && block->kind == BM_INSN_CONDITIONAL))
			block->not_taken_count = row->count;
	}
	return true;
}

bool bm_graph_init_flow(const struct bm_function_graph *graph, struct bm_flow_graph *flow)
{
	flow->blocks.count = flow->edges.count = 0;
	if (!bm_vec_reserve(&flow->blocks, graph->blocks.count) ||
	    !bm_vec_reserve(&flow->edges, graph->edges.count))
		return false;
	flow->blocks.count = graph->blocks.count;
	bm_vec_each(edge, &graph->edges)
		flow->edges.items[flow->edges.count++] =
			(struct bm_flow_edge){ .source = edge->source, .target = edge->target };
	return true;
}

void bm_graph_free(struct bm_function_graph *graph)
{
	bm_vec_free(&graph->blocks);
	bm_vec_free(&graph->edges);
}
