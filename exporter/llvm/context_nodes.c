#include "exporter/llvm/context_nodes.h"

static const struct bm_tree_call no_caller = { BM_TREE_ROOT, 0 };

static struct bm_tree_call get_outer_call(const struct bm_profile_tree *tree, struct bm_tree_call call)
{
	return (struct bm_tree_call){ tree->nodes.items[call.node].parent,
				      tree->nodes.items[call.node].call_location };
}

/* Returns whether the length calls that end at inner equal those that end at outer. */
static bool are_calls_equal(const struct bm_profile_tree *tree, struct bm_tree_call inner,
			    struct bm_tree_call outer, size_t length)
{
	for (; length; length--, inner = get_outer_call(tree, inner), outer = get_outer_call(tree, outer))
		if (inner.location != outer.location ||
		    tree->nodes.items[inner.node].name != tree->nodes.items[outer.node].name)
			return false;
	return true;
}

/* If the calls up to call end with a sequence that occurs twice in a row, returns the end of the first. */
static struct bm_tree_call collapse_recursion(const struct bm_profile_tree *tree, struct bm_tree_call call)
{
	struct bm_tree_call outer = call;

	for (size_t length = 1; 2 * length <= tree->nodes.items[call.node].depth; length++) {
		outer = get_outer_call(tree, outer);
		if (are_calls_equal(tree, call, outer, length))
			return outer;
	}
	return call;
}

uint32_t bm_context_nodes_add_callee(struct bm_profile_tree *tree, struct bm_tree_call call, uint32_t name)
{
	bool has_caller =
		call.node != BM_TREE_ROOT && tree->nodes.items[call.node].depth < BM_SOURCE_DEPTH_MAX;

	call = has_caller ? collapse_recursion(tree, call) : no_caller;
	return bm_tree_add_child(tree, call.node, call.location, name);
}

/* Returns the node of the frame with that index, when call calls its outermost function. */
static uint32_t add_frame(struct bm_profile_tree *tree, struct bm_tree_call call, uint32_t index)
{
	const struct bm_code_frame *frame = &tree->map->frames.items[index];

	if (frame->parent != BM_LLVM_NONE)
		call = (struct bm_tree_call){ add_frame(tree, call, frame->parent), frame->call_location };

	uint32_t node = bm_context_nodes_add_callee(tree, frame->is_detached ? no_caller : call, frame->name);

	if (frame->parent != BM_LLVM_NONE)
		tree->nodes.items[node].attributes |= BM_WAS_INLINED;
	return node;
}

/* Returns the call that enters the function at address in context. If it is unknown, the context is dropped,
 * because the compiler would find no such callee at its call site and lose the counts. */
static struct bm_tree_call find_entering_call(struct bm_context_nodes *nodes, uint32_t context,
					      uint64_t address)
{
	struct bm_tree_call call = nodes->calls[context];

	if (call.node == BM_TREE_ROOT || (nodes->is_plain && !nodes->tree->map->has_probes))
		return call;

	const struct bm_tail_call_path *path = bm_tail_calls_find_path(
		&nodes->tail_calls, nodes->contexts->nodes.items[context].call_site, address);

	nodes->tree->has_failed |= !path;
	if (!path || !path->is_known)
		return nodes->is_plain ? call : no_caller;
	for (size_t i = 0; i < path->length; i++) {
		const struct bm_code_site *jump = bm_code_map_find_call(nodes->tree->map, path->jumps[i]);

		call = jump ? (struct bm_tree_call){ add_frame(nodes->tree, call, jump->frame),
						     jump->location }
			    : no_caller;
	}
	return call;
}

uint32_t bm_context_nodes_add_site(struct bm_context_nodes *nodes, uint32_t context,
				   const struct bm_code_site *site)
{
	struct bm_cached_node *cached = &nodes->cache[site->frame];

	if (cached->context_position != context + 1)
		*cached = (struct bm_cached_node){
			context + 1,
			add_frame(nodes->tree, find_entering_call(nodes, context, site->address), site->frame)
		};
	return cached->node;
}

bool bm_context_nodes_init(struct bm_context_nodes *nodes, struct bm_profile_tree *tree,
			   const struct bm_call_contexts *contexts, const struct bm_disasm *disasm,
			   const struct bm_binary_profile *binary)
{
	*nodes = (struct bm_context_nodes){ tree, contexts, binary->is_plain,
					    .calls = calloc(contexts->nodes.count, sizeof(*nodes->calls)),
					    .cache = calloc(tree->map->frames.count + 1,
							    sizeof(*nodes->cache)) };
	if (!nodes->calls || !nodes->cache ||
	    !bm_tail_calls_init(&nodes->tail_calls, disasm, &contexts->branches, binary->threads))
		return false;
	for (size_t i = 1; i < contexts->nodes.count; i++) {
		const struct bm_call_context *context = &contexts->nodes.items[i];
		const struct bm_code_site *site =
			bm_is_internal(context->call_site)
				? bm_code_map_find_call(tree->map, context->call_site)
				: nullptr;

		if (site)
			nodes->calls[i] = (struct bm_tree_call){
				bm_context_nodes_add_site(nodes, context->parent, site), site->location
			};
	}
	return !tree->has_failed;
}

void bm_context_nodes_free(struct bm_context_nodes *nodes)
{
	bm_tail_calls_free(&nodes->tail_calls);
	free(nodes->calls);
	free(nodes->cache);
}
