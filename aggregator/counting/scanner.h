/* scanner.h: scans the chunks of one record stream in order, and tracks its events and address spaces.
 *
 * Records from different CPUs are unordered, so a sample can precede the mapping that it needs. The
 * watermark is the time before which all changes are known: a chunk can be counted once the watermark has
 * passed all its samples. A record that arrives with an earlier time is treated as occurring at the
 * watermark. */
#pragma once
#include "aggregator/perf/auxtrace.h"
#include "aggregator/perf/event_selection.h"
#include "aggregator/perf/record_source.h"
#include "aggregator/perf/sample_filter.h"
#include "aggregator/perf/sideband_decoder.h"

#include <pthread.h>

struct bm_scanner {
	/* Workers read these fields under lock. The scanning thread writes them under lock and reads them
	 * without it. */
	pthread_rwlock_t lock;
	alignas(64) struct bm_event_table events;
	struct bm_event_selection selection;
	struct bm_auxtrace trace;
	const struct bm_sample_filter *filter;
	bool skips_contexts; /* see bm_read_options */
	alignas(64) struct bm_history history;

	/* Accessed only by the scanning thread. */
	alignas(64) struct bm_binary_table binaries;
	struct bm_profile *profile;
	uint64_t watermark, latest, latest_before_round;
	uint64_t record_count, sample_bytes_in_round;
	uint64_t late_change_count, quota;
	bool is_sample_pass; /* copy of bm_record_source.is_sample_pass: every change is known */
	struct bm_losses losses;
};

/* The result of scanning a chunk. */
struct bm_chunk_info {
	uint64_t min_time, max_time; /* bounds of its sample times */
	uint64_t first_record;
	uint64_t quota; /* samples that may still be counted, at the start of the chunk */
	bool has_samples;
	/* Trace data is written long after the time that it covers, so it is counted as late as possible.
	 * It can refer to any version of an address space, so none is freed. */
	bool has_trace;
	bool is_untimed; /* A record's index in the stream replaces its timestamp. */
	bool has_no_pid; /* Samples have no PID, so all mappings belong to PID 0. */
};

/* Initializes scanner to add binaries and losses to profile. profile and filter must outlive it. */
void bm_scanner_init(struct bm_scanner *scanner, struct bm_profile *profile,
		     const struct bm_sample_filter *filter);

/* Frees the contents of scanner. */
void bm_scanner_free(struct bm_scanner *scanner);

/* Scans the next chunk, fills info, and advances the watermark as far as the round markers allow. Returns
 * 0 or -errno. */
[[nodiscard]] int bm_scanner_scan_chunk(struct bm_scanner *scanner, const struct bm_chunk *chunk,
					struct bm_chunk_info *info, struct bm_error *err);
/* Applies the address-space changes before the watermark. min_time must not exceed that of any chunk in
 * use. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_scanner_apply_changes(struct bm_scanner *scanner, uint64_t min_time,
					   struct bm_error *err);
/* Completes the profile after the last chunk. name appears in messages. Returns 0 or -errno. */
[[nodiscard]] int bm_scanner_finish(struct bm_scanner *scanner, const char *name,
				    const struct bm_logger *logger, struct bm_error *err);

/* Returns the time at which to look up the address space of the record at index in the chunk. */
static inline uint64_t bm_get_lookup_time(const struct bm_chunk_info *info, size_t index, uint64_t timestamp)
{
	uint64_t time = info->is_untimed ? info->first_record + index : timestamp;

	return time < info->min_time ? info->min_time : time - (time == UINT64_MAX);
}

/* Decrements *quota and returns true, or returns false if it is 0. */
static inline bool bm_quota_consume(uint64_t *quota)
{
	return *quota && (*quota)--;
}

/* Returns the reason to drop sample regardless of its location. If there is none, decrements *quota and
 * returns BM_STAT_COUNT. */
static inline enum bm_stat bm_scanner_get_drop_reason(const struct bm_scanner *scanner,
						      const struct bm_perf_sample *sample, uint64_t *quota)
{
	if (!sample->event)
		return BM_STAT_DROPPED_UNKNOWN_EVENT;
	if (!sample->event->is_selected && !sample->address)
		return BM_STAT_DROPPED_OTHER_EVENT;
	if (sample->mode > PERF_RECORD_MISC_USER)
		return sample->mode == BM_MISC_MAPPINGS_LOST ? BM_STAT_DROPPED_LOST_MAPPINGS
							     : BM_STAT_DROPPED_GUEST;
	if (!sample->ip && !sample->branch_count)
		return BM_STAT_DROPPED_NO_ADDRESS;

	enum bm_stat reason = bm_filter_get_drop_reason(scanner->filter, sample->pid, sample->time);

	return reason != BM_STAT_COUNT || bm_quota_consume(quota) ? reason : BM_STAT_DROPPED_OVER_LIMIT;
}
