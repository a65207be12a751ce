#include "exporter/mapping/similarity/candidate_queue.h"

static bool is_better(const struct bm_candidate *a, const struct bm_candidate *b)
{
	if (a->score != b->score)
		return a->score > b->score;
	if (a->indexes[BM_PROFILED] != b->indexes[BM_PROFILED])
		return a->indexes[BM_PROFILED] < b->indexes[BM_PROFILED];
	return a->indexes[BM_TARGET] < b->indexes[BM_TARGET];
}

/* Stores candidate in the vacant item at index, or in one of its ancestors. */
static void insert_toward_root(bm_candidate_queue *queue, size_t index, struct bm_candidate candidate)
{
	for (; index && is_better(&candidate, &queue->items[(index - 1) / 2]); index = (index - 1) / 2)
		queue->items[index] = queue->items[(index - 1) / 2];
	queue->items[index] = candidate;
}

bool bm_candidates_push(bm_candidate_queue *queue, struct bm_candidate candidate)
{
	if (!bm_vec_reserve(queue, 1))
		return false;
	insert_toward_root(queue, queue->count++, candidate);
	return true;
}

bool bm_candidates_pop(bm_candidate_queue *queue, float min_score, struct bm_candidate *best)
{
	size_t index = 0;

	if (!queue->count || queue->items->score < min_score)
		return false;
	*best = *queue->items;
	queue->count--;
	for (size_t child; (child = 2 * index + 1) < queue->count; index = child) {
		child +=
			child + 1 < queue->count && is_better(&queue->items[child + 1], &queue->items[child]);
		queue->items[index] = queue->items[child];
	}
	insert_toward_root(queue, index, queue->items[queue->count]);
	return true;
}
