#include "aggregator/counting/sample_counter.h"

#include "aggregator/counting/arm_spe_counter.h"
#include "aggregator/counting/auxiliary_rows.h"
#include "aggregator/counting/branch_stack.h"
#include "aggregator/counting/context_counter.h"
#include "common/huge_pages.h"

constexpr int GROUP_SIZE = 192;	   /* samples looked up under one lock */
constexpr int KEYS_MAX = 12 << 20; /* in the private tables of all workers together */

struct bm_counter {
	struct bm_scanner *scanner;
	struct bm_stats totals;
	unsigned sources;
	struct bm_count_table traces, ips, periods;
	size_t keys_max;
	uint64_t unflushed_weight; /* sum of the weights in the private tables */
	uint64_t quota;
	struct bm_table_writer *writers[BM_TABLE_COUNT]; /* for rows that bypass the tables above */
	struct bm_context_counter *contexts;		 /* NULL before the first call stack */
	size_t ip_count, period_count;
	struct bm_count_slot ip_batch[GROUP_SIZE], period_batch[GROUP_SIZE];
	struct bm_trace_batch batch;
	struct bm_location_ids ids;
};

/* A decoded sample that is usable after scanner->lock is released. */
struct pending_sample {
	struct bm_perf_sample sample; /* Its event must not be read. Its period is its weight. */
	struct bm_space_snapshot snapshot;
	uint64_t record_number; /* in the stream */
	bool is_selected, is_walk;
	enum bm_stat drop_reason; /* BM_STAT_COUNT: none */
};

struct bm_counter *bm_counter_new(struct bm_scanner *scanner, unsigned worker_count)
{
	struct bm_counter *counter = bm_pages_alloc(sizeof(*counter));

	if (counter) {
		counter->scanner = scanner;
		counter->keys_max = KEYS_MAX / worker_count;
		counter->batch.end = 1;
		bm_ids_init(&counter->ids);
	}
	return counter;
}

static bool begin_writers(struct bm_counter *counter)
{
	for (size_t i = 0; i < BM_TABLE_COUNT; i++)
		if (!counter->writers[i] &&
		    !(counter->writers[i] = bm_table_writer_open(&counter->scanner->profile->tables[i], 0)))
			return false;
	return true;
}

static bool end_writers(struct bm_counter *counter)
{
	bool ok = true;

	bm_context_counter_close(counter->contexts);
	counter->contexts = nullptr;
	for (size_t i = 0; i < BM_TABLE_COUNT; i++) {
		ok &= !counter->writers[i] || bm_table_writer_close(counter->writers[i]);
		counter->writers[i] = nullptr;
	}
	return ok;
}

void bm_counter_free(struct bm_counter *counter)
{
	if (!counter)
		return;
	end_writers(counter);
	bm_count_table_free(&counter->traces);
	bm_count_table_free(&counter->ips);
	bm_count_table_free(&counter->periods);
	bm_ids_free(&counter->ids);
	bm_pages_free(counter, sizeof(*counter));
}

static bool drain_traces(struct bm_counter *counter)
{
	if (!bm_count_table_reserve(&counter->traces, counter->batch.end, true))
		return false;
	bm_count_table_add_traces(&counter->traces, &counter->batch);
	counter->batch.end = 1;
	return true;
}

static bool drain_ips(struct bm_counter *counter)
{
	if (!bm_count_table_reserve(&counter->ips, counter->ip_count, false) ||
	    (counter->period_count &&
	     !bm_count_table_reserve(&counter->periods, counter->period_count, false)))
		return false;
	bm_count_table_add_ips(&counter->ips, counter->ip_batch, counter->ip_count, true);
	bm_count_table_add_ips(&counter->periods, counter->period_batch, counter->period_count, false);
	counter->ip_count = counter->period_count = 0;
	return true;
}

static void add_trace(struct bm_table_writer *writer, const struct bm_location_ids *ids,
		      const struct bm_count_slot *slot)
{
	struct bm_row row = {
		.trace = { bm_ids_get_location(ids, slot->location_id & ~BM_MISPREDICTED),
			   bm_ids_get_location(ids, slot->trace.target),
			   bm_ids_get_location(ids, slot->trace.range_end) },
		.count = slot->count,
		.mispredictions = slot->location_id & BM_MISPREDICTED ? slot->count : 0,
	};
	uint32_t target = bm_location_get_binary(row.trace.target);

	if (!target || bm_location_get_binary(row.trace.range_end) != target)
		row.trace.range_end = BM_LOCATION_NONE;
	if (target || bm_location_get_binary(row.trace.source))
		bm_table_writer_add(writer, &row);
}

static bool flush_table(struct bm_counter *counter, struct bm_count_table *table, enum bm_table destination)
{
	struct bm_table_writer *writer =
		bm_table_writer_open(&counter->scanner->profile->tables[destination], table->used);
	size_t count = 0;

	if (!writer)
		return false;
	/* Compacting the slots first removes an unpredictable branch from the next loop. */
	for (size_t i = 0; i < table->capacity; i++) {
		table->items[count] = table->items[i];
		count += table->items[i].location_id != 0;
	}
	for (const struct bm_count_slot *slot = table->items; slot < table->items + count; slot++) {
		if (destination == BM_TRACES) {
			add_trace(writer, &counter->ids, slot);
			continue;
		}

		struct bm_row row = { .key = { bm_ids_get_location(&counter->ids, slot->location_id) },
				      .count = slot->count,
				      .first_time = slot->first_time };

		if (destination == BM_IP_PERIODS)
			row = (struct bm_row){ .key = { row.site.address },
					       .count = slot->period_sum,
					       .sample_count = slot->count };
		bm_table_writer_add(writer, &row);
	}
	bm_count_table_free(table);
	return bm_table_writer_close(writer);
}

int bm_counter_flush(struct bm_counter *counter, struct bm_error *err)
{
	counter->unflushed_weight = 0;
	if (end_writers(counter) && drain_traces(counter) &&
	    flush_table(counter, &counter->traces, BM_TRACES) && drain_ips(counter) &&
	    flush_table(counter, &counter->ips, BM_IPS) &&
	    flush_table(counter, &counter->periods, BM_IP_PERIODS))
		return 0;
	return bm_fail_memory(err);
}

void bm_counter_add_totals(const struct bm_counter *counter, struct bm_profile *profile)
{
	bm_stats_add(&profile->stats, &counter->totals);
	profile->sources |= counter->sources;
}

static bool has_resolved_address(const struct bm_trace_batch *batch, size_t first)
{
	for (size_t i = first; i < batch->end; i++)
		if (MAX(batch->from[i], batch->to[i]) >= BM_SPECIAL_LOCATION_COUNT)
			return true;
	return false;
}

static void count_ip(struct bm_counter *counter, const struct bm_perf_sample *sample, uint32_t id)
{
	counter->ip_batch[counter->ip_count++] =
		(struct bm_count_slot){ .location_id = id, .first_time = sample->time, .count = 1 };
	if (sample->period)
		counter->period_batch[counter->period_count++] =
			(struct bm_count_slot){ .location_id = id, .period_sum = sample->period, .count = 1 };
}

static void add_repeats(struct bm_counter *counter, uint64_t location, uint64_t branch_count,
			uint64_t sample_count)
{
	uint32_t binary = bm_location_get_binary(location);

	if (binary)
		bm_table_writer_add(counter->writers[BM_REPEATS],
				    &(struct bm_row){ .key = { bm_make_location(binary, 0) },
						      .count = branch_count,
						      .sample_count = sample_count });
}

/* Adds a repeated sample to BM_REPEATS. Its entries start at index first of the batch; ip_id is 0 if its
 * IP was not counted. */
static void count_repeat(struct bm_counter *counter, size_t first, uint32_t ip_id)
{
	const uint32_t *sources = counter->batch.from;

	add_repeats(counter, bm_ids_get_location(&counter->ids, ip_id), 0, 1);
	for (size_t start = first, end; start < counter->batch.end; start = end) {
		const struct bm_id_range range = bm_ids_find_range(&counter->ids, sources[start]);

		for (end = start + 1; end < counter->batch.end && sources[end] - range.base < range.size;)
			end++;
		add_repeats(counter, range.location, end - start, 0);
	}
}

/* Returns false, with nothing counted, if location IDs or memory are exhausted. */
static bool count_sample(struct bm_counter *counter, const struct pending_sample *item)
{
	const struct bm_perf_sample *sample = &item->sample;
	uint64_t address = sample->ip || !sample->branch_count ? sample->ip : bm_load64(sample->branches);
	const struct bm_translation *range = bm_ids_translate(&counter->ids, &item->snapshot, address);

	if (!range || (sample->tag.flags & BM_TAG_REPEAT && !begin_writers(counter)))
		return false;

	uint32_t id = bm_translation_get_id(range, address);
	size_t first = counter->batch.end;

	if (sample->branch_count && !bm_batch_append_stack(&counter->batch, &counter->ids, &item->snapshot,
							   sample, range, &counter->totals))
		return false;
	if (sample->tag.flags & BM_TAG_REPEAT)
		count_repeat(counter, first, sample->ip ? id : 0);
	if (sample->ip && id >= BM_SPECIAL_LOCATION_COUNT)
		count_ip(counter, sample, id);
	else if (!has_resolved_address(&counter->batch, first))
		counter->totals.values[bm_space_get_drop_reason(&item->snapshot, id)]++;
	counter->unflushed_weight += sample->branch_count + 1;
	return true;
}

static bool count_contexts(struct bm_counter *counter, const struct pending_sample *item)
{
	counter->totals.values[BM_STAT_CALL_STACKS]++;
	if (counter->scanner->skips_contexts)
		return true;
	if (!counter->contexts &&
	    !(begin_writers(counter) && (counter->contexts = bm_context_counter_open(counter->writers))))
		return false;
	bm_context_counter_add(counter->contexts, &item->sample, &item->snapshot, item->is_walk,
			       item->record_number);
	return true;
}

static int count_group(struct bm_counter *counter, const struct pending_sample *items, size_t count,
		       struct bm_error *err)
{
	for (const struct pending_sample *item = items; item < items + count; item++) {
		if (item->drop_reason != BM_STAT_COUNT) {
			counter->totals.values[item->drop_reason]++;
			continue;
		}
		if (bm_has_auxiliary_rows(&item->sample)) {
			if (!begin_writers(counter))
				return bm_fail_memory(err);
			bm_add_auxiliary_rows(&item->sample, item->is_selected, &item->snapshot,
					      counter->writers, &counter->totals);
		}
		while (item->is_selected && !count_sample(counter, item))
			if (bm_counter_flush(counter, err) || !bm_ids_reset(&counter->ids))
				return bm_fail_memory(err);
		if (item->sample.call_chain_count && item->is_selected && !count_contexts(counter, item))
			return bm_fail_memory(err);
		if (counter->batch.end > BM_TRACE_BATCH_SIZE && !drain_traces(counter))
			return bm_fail_memory(err);
	}
	if (!drain_ips(counter))
		return bm_fail_memory(err);
	if (counter->unflushed_weight > INT32_MAX ||
	    counter->traces.used + counter->ips.used + counter->periods.used > counter->keys_max)
		return bm_counter_flush(counter, err);
	return 0;
}

/* Some CPUs record the newest branch twice. A forward or long backward branch cannot be a loop by itself,
 * so its duplicate is dropped. That of a short backward branch is kept, as in perf2bolt and Propeller. */
static void drop_duplicate_branch(struct bm_stats *totals, struct bm_perf_sample *sample)
{
	constexpr int ENTRY_SIZE = sizeof(struct perf_branch_entry);
	constexpr int ADDRESSES_SIZE = 2 * sizeof(uint64_t);
	constexpr int SHORT_BRANCH_MAX = 4096;
	const uint8_t *newest = sample->branches;

	if (sample->branch_count < 2 || memcmp(newest, newest + ENTRY_SIZE, ADDRESSES_SIZE) ||
	    !sample->has_ranges || bm_load64(newest) - bm_load64(newest + 8) <= SHORT_BRANCH_MAX ||
	    sample->event->source != BM_SOURCE_HARDWARE)
		return;
	sample->branches += ENTRY_SIZE;
	sample->branch_count--;
	totals->values[BM_STAT_SKIPPED_REPEATED]++;
}

/* Returns the period that weights an IP or memory sample, or 0 if unknown. Branch-stack samples are
 * unweighted, as in the optimizers' own converters. */
static uint64_t get_weight(const struct bm_perf_sample *sample)
{
	const struct perf_event_attr *attr = &sample->event->attr;

	if (attr->sample_type & PERF_SAMPLE_BRANCH_STACK)
		return 0;
	if (sample->period)
		return sample->period;
	return attr->freq ? 0 : attr->sample_period;
}

static void count_tag(struct bm_stats *totals, const struct bm_perf_sample *sample)
{
	if (sample->tag.flags & BM_TAG_REPEAT) {
		totals->values[BM_STAT_REPEATED_SAMPLES]++;
	} else if (sample->event->source == BM_SOURCE_WALK) {
		totals->values[BM_STAT_WALKS]++;
		totals->values[BM_STAT_WALK_BRANCHES] += sample->branch_count;
		if (sample->tag.end && sample->tag.end <= BM_WALK_END_COUNT)
			totals->values[BM_STAT_END_FULL_DEPTH + sample->tag.end - 1]++;
	}
}

/* Decodes up to GROUP_SIZE samples from record index *next into items, stopping at trace data, and
 * advances *next. Returns the sample count or -errno. */
static int decode_group(struct bm_counter *counter, const struct bm_chunk *chunk,
			const struct bm_chunk_info *info, size_t *next, struct pending_sample *items,
			struct bm_error *err)
{
	const struct bm_scanner *scanner = counter->scanner;
	struct bm_space_cache cache = BM_EMPTY_SPACE_CACHE;
	uint64_t entry_count = 0;
	size_t index = *next;
	int count = 0;

	for (; index < chunk->memory.starts.count && count < GROUP_SIZE; index++) {
		const uint8_t *record = chunk->data + chunk->memory.starts.items[index];
		struct pending_sample *item = &items[count];
		struct bm_perf_sample *sample = &item->sample;

		__builtin_prefetch(
			chunk->data +
			chunk->memory.starts.items[MIN(index + 8, chunk->memory.starts.count - 1)]);
		if (info->has_trace && bm_record_load_header(record).type == BM_RECORD_AUXTRACE)
			break;
		if (bm_record_load_header(record).type != PERF_RECORD_SAMPLE)
			continue;
		if (!bm_sample_decode(&scanner->events, record, sample))
			return bm_chunk_fail(chunk, record, "the fields of this sample do not fit its size",
					     err);
		count++;
		entry_count += sample->branch_count + sample->not_taken_count;
		if (sample->event && sample->event->has_tags)
			count_tag(&counter->totals, sample);
		item->drop_reason = bm_scanner_get_drop_reason(scanner, sample, &counter->quota);
		if (!sample->event || item->drop_reason != BM_STAT_COUNT)
			continue;
		item->is_selected = sample->event->is_selected;
		item->is_walk = sample->event->source == BM_SOURCE_WALK;
		item->record_number = info->first_record + index;
		counter->sources |= (unsigned)item->is_selected << sample->event->source;
		counter->totals.values[BM_STAT_EMPTY_STACKS] +=
			sample->event->source == BM_SOURCE_HARDWARE &&
			!(sample->branch_count | sample->not_taken_count);
		drop_duplicate_branch(&counter->totals, sample);
		sample->period = get_weight(sample);
		item->snapshot =
			bm_space_get_snapshot(&scanner->history, &cache, info->has_no_pid ? 0 : sample->pid,
					      bm_get_lookup_time(info, index, sample->time));
	}
	counter->totals.values[BM_STAT_SAMPLES] += (uint64_t)count;
	counter->totals.values[BM_STAT_BRANCH_ENTRIES] += entry_count;
	*next = index;
	return count;
}

int bm_counter_count_chunk(struct bm_counter *counter, const struct bm_chunk *chunk,
			   const struct bm_chunk_info *info, struct bm_error *err)
{
	struct pending_sample items[GROUP_SIZE];
	int rc = 0;

	counter->quota = info->quota;
	for (size_t next = 0; !rc && next < chunk->memory.starts.count;) {
		const uint8_t *record = chunk->data + chunk->memory.starts.items[next];

		if (info->has_trace && bm_record_load_header(record).type == BM_RECORD_AUXTRACE) {
			if (!begin_writers(counter))
				return bm_fail_memory(err);
			bm_spe_count_records(counter->scanner, record, counter->writers, &counter->totals,
					     &counter->quota);
			next++;
			continue;
		}
		pthread_rwlock_rdlock(&counter->scanner->lock);

		int count = decode_group(counter, chunk, info, &next, items, err);

		pthread_rwlock_unlock(&counter->scanner->lock);
		rc = count < 0 ? count : count_group(counter, items, (size_t)count, err);
	}
	return rc;
}
