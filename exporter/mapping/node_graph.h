/* node_graph.h: the control-flow graph of a function, in a form that does not depend on its layout.
 * A node is a chain of blocks without a merge or a decision; unconditional jumps and padding are not nodes.
 * A call can be expanded: the graph then also holds an instance of the callee, as if it were inlined. */
#pragma once
#include "exporter/mapping/code_scanner.h"

/* Indexes the ends of an edge, and the edge lists of a node. */
enum bm_direction {
	BM_BACKWARD, /* the source of an edge; the incoming edges of a node */
	BM_FORWARD,
};

enum bm_node_kind {
	BM_NODE_PLAIN, /* It has one successor. */
	BM_NODE_CONDITIONAL,
	BM_NODE_CALL, /* or tail call */
	BM_NODE_INDIRECT_JUMP,
	BM_NODE_RETURN,
	BM_NODE_TRAP,
};

struct bm_node {
	uint64_t count;	 /* of executions or, without branches, of IP samples; scaled */
	uint64_t weight; /* its unscaled taken branches or, without branches, IP samples */
	uint32_t first_block, last_block;
	uint32_t first_edges[2]; /* by enum bm_direction */
	uint32_t instance;
	uint32_t callee; /* the function that it calls directly, or BM_NO_INDEX */
	enum bm_node_kind kind;
	bool is_fatal, is_expanded;

	/* See node_tokens.h. Until its weight is set, tokens is a range of insn_tokens. */
	bool is_scanned;
	uint32_t condition;
	uint32_t referenced; /* see struct bm_scan */
	struct bm_token_set tokens;
	uint64_t shapes, content; /* see struct bm_scan */

	uint32_t match;	  /* the node of the other build, or BM_NO_INDEX */
	float similarity; /* of a profiled node to its match */
	bool is_relevant; /* It may have run, or lies close behind a node that has. */
};

struct bm_node_edge {
	uint32_t ends[2];    /* by enum bm_direction; the target of an exit is BM_FLOW_EXTERNAL */
	uint32_t next[2];    /* in the incoming list of its target, and in the outgoing list of its source */
	uint32_t block_edge; /* the first edge between blocks on its path, or BM_NO_INDEX if there is none */
	bool is_taken;
	uint64_t count;
};

struct bm_instance {
	uint32_t function;
	uint32_t call;	       /* the node that it expands; BM_NO_INDEX for instance 0 */
	uint32_t continuation; /* the successor that call had */
	uint32_t depth;
	uint32_t match_count;		 /* of its nodes */
	uint32_t first_node, node_count; /* The first node is its entry. */
	double scale;			 /* its share of the function's counts */
	uint64_t entry_count;		 /* unscaled */
};

/* The blocks and edges of one fragment of an instance. They refer to each other by indexes relative to
 * first_block and first_edge. */
struct bm_graph_part {
	uint32_t fragment, instance;
	uint32_t first_block, block_count;
	uint32_t first_edge, edge_count;
};

struct bm_block_link {
	uint32_t part;
	uint32_t node;		 /* or BM_NO_INDEX */
	uint32_t next;		 /* its only successor, unless it ends in a call; else BM_NO_INDEX */
	uint32_t incoming_count; /* of the edges from blocks that are not forwarders */
	uint32_t destination;	 /* the first block on its path that is not a forwarder */
};

/* Initialize with bm_node_graph_init(). May be reused for any number of functions. */
struct bm_node_graph {
	struct bm_code_scanner scanner;
	bool uses_samples;
	BM_VEC(struct bm_instance) instances;
	BM_VEC(struct bm_node) nodes;
	BM_VEC(struct bm_node_edge) edges;
	bm_tokens tokens, insn_tokens;

	BM_VEC(struct bm_graph_part) parts;
	BM_VEC(struct bm_graph_block) blocks;
	BM_VEC(struct bm_block_link) links; /* one for each block */
	BM_VEC(struct bm_graph_edge) block_edges;
	bm_indexes block_targets; /* for each of block_edges, an index into blocks or BM_FLOW_EXTERNAL */

	struct bm_function_graph scratch_graph;
};

/* Loops with edge pointing to each incoming or outgoing edge of the node at index. */
#define bm_node_each_edge(edge, graph, index, direction)                                                     \
	for (struct bm_node_edge *edge =                                                                     \
		     bm_node_graph_get_edge(graph, (graph)->nodes.items[index].first_edges[direction]);      \
	     edge; edge = bm_node_graph_get_edge(graph, edge->next[direction]))

/* Returns the edge at index; NULL for BM_NO_INDEX. */
static inline struct bm_node_edge *bm_node_graph_get_edge(const struct bm_node_graph *graph, uint32_t index)
{
	return index == BM_NO_INDEX ? nullptr : &graph->edges.items[index];
}

/* Returns the index in block_edges of the first outgoing edge of block. */
static inline uint32_t bm_node_graph_get_block_edge(const struct bm_node_graph *graph, uint32_t block)
{
	return graph->parts.items[graph->links.items[block].part].first_edge +
	       graph->blocks.items[block].first_edge;
}

/* Returns the block after block in node, or BM_NO_INDEX. */
static inline uint32_t bm_node_get_next_block(const struct bm_node_graph *graph, const struct bm_node *node,
					      uint32_t block)
{
	return block == node->last_block ? BM_NO_INDEX
					 : graph->links.items[graph->links.items[block].next].destination;
}

/* Returns whether edge leaves a conditional branch when the even one of its two conditions holds. That does
 * not change if the branch is inverted. The source of edge must be scanned. */
static inline bool bm_node_edge_get_polarity(const struct bm_node_graph *graph,
					     const struct bm_node_edge *edge)
{
	const struct bm_node *source = &graph->nodes.items[edge->ends[BM_BACKWARD]];

	return source->kind == BM_NODE_CONDITIONAL && edge->is_taken != (source->condition & 1);
}

/* Returns whether the counts of instance, of the target's graph, are used. A callee that has its own counts
 * gains nothing from an instance in which all counts are guesses. */
static inline bool bm_instance_is_informative(const struct bm_node_graph *graph,
					      const struct bm_instance *instance)
{
	constexpr double MATCHED_FRACTION_MIN = 0.1;

	return !instance->depth || !graph->scanner.build->fragments[instance->function].is_selected ||
	       instance->match_count > MATCHED_FRACTION_MIN * instance->node_count;
}

/* Initializes graph for functions of build. With uses_samples, its counts are IP samples. */
void bm_node_graph_init(struct bm_node_graph *graph, const struct bm_build *build, bool uses_samples);
/* Frees the arrays of graph. */
void bm_node_graph_free(struct bm_node_graph *graph);

/* Returns whether function is decoded, so that it can have a graph. */
bool bm_node_graph_accepts(const struct bm_build *build, uint32_t function);

/* Replaces the contents of graph with function, which it must accept. Returns false if out of memory. */
[[nodiscard]] bool bm_node_graph_load(struct bm_node_graph *graph, uint32_t function);
/* Adds an instance of callee, with its counts multiplied by scale, and routes the outgoing edge of the node
 * call through it. An indirect call keeps that edge and gets another one. Call bm_node_graph_link()
 * afterwards. Returns false if out of memory. */
[[nodiscard]] bool bm_node_graph_expand(struct bm_node_graph *graph, uint32_t call, uint32_t callee,
					double scale);
/* Undoes the expansion that added the instance at index: it loses its counts and matches. The outgoing edge
 * lists stay valid. */
void bm_node_graph_collapse(struct bm_node_graph *graph, uint32_t index);
/* Rebuilds the edge lists of all nodes. */
void bm_node_graph_link(struct bm_node_graph *graph);
