/* function_mapping.h: maps the counts of one function that differs between two builds. */
#pragma once
#include "exporter/inference/traces.h"
#include "exporter/mapping/call_mapping.h"
#include "exporter/mapping/flow_model.h"
#include "exporter/mapping/node_matcher.h"
#include "exporter/mapping/node_weights.h"

/* What mapping one function, the root, yields. Counts still have to be multiplied by the share of the root's
 * counts that no other root has taken over. */
struct bm_function_mapping {
	uint32_t root;
	uint64_t entry_count;	 /* of the root's pair */
	bm_inferred_rows traces; /* in the target; a call may lead to a function without counts */
	/* Where the samples of instructions go. */
	BM_VEC(struct bm_site_mapping {
		uint64_t profiled; /* 0: one sample for an unmatched node */
		uint64_t target;
		double scale;
	})
	sites;
	/* The root, and the callees that were expanded in it. */
	BM_VEC(struct bm_contribution {
		uint32_t function;
		double scale;		   /* its share of the function's counts */
		double exact, approximate; /* the unscaled weights of its matched nodes */
	})
	contributions;
	struct bm_call_mappings calls; /* only if the profile has contexts */
};

/* The state of one thread. */
struct bm_function_mapper {
	struct bm_node_matcher matcher;
	struct bm_node_weights weights;
	struct bm_flow_model model;
	struct bm_flow_graph block_flow; /* the blocks and block edges of the target graph */
	bm_addresses insns[BM_SIDE_COUNT];
	bool maps_calls; /* set by the caller */
};

/* Initializes mapper for paired builds, which must outlive it. With uses_samples, the profile has no
 * branches. */
void bm_function_mapper_init(struct bm_function_mapper *mapper, struct bm_build *const builds[BM_SIDE_COUNT],
			     bool uses_samples);
/* Frees the arrays of mapper. */
void bm_function_mapper_free(struct bm_function_mapper *mapper);

/* Fills mapping, which is zeroed except for root. bm_node_graph_accepts() must hold for the root and its
 * pair. The caller calls bm_function_mapping_free(), also after a failure. Returns false if out of memory. */
[[nodiscard]] bool bm_function_mapper_run(struct bm_function_mapper *mapper,
					  struct bm_function_mapping *mapping);
/* Frees the arrays of mapping. */
void bm_function_mapping_free(struct bm_function_mapping *mapping);
