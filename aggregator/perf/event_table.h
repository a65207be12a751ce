/* event_table.h: the events of one recording, and the record layout of each. */
#pragma once
#include "common/hash_map.h"
#include "common/perf_records.h"
#include "common/profile/profile.h"
#include "common/vec.h"

constexpr size_t BM_EVENTS_MAX = 1 << 17;

/* A flag of a branch entry that perf has synthesized from an Arm SPE record. */
constexpr uint64_t BM_BRANCH_NOT_TAKEN = UINT64_C(1) << 33;

struct bm_event {
	struct perf_event_attr attr;
	char name[BM_EVENT_NAME_SIZE];
	enum bm_source source;
	bool has_ranges; /* Its stacks hold every taken branch, so straight-line code lies between entries. */
	bool has_tags;	 /* Its raw data is a struct bm_sample_tag. */
	bool has_samples, is_selected, is_memory; /* set at the first sample; see event_selection.h */
	/* If not 0, its samples are attributed to the group member at its own index plus counted_member. */
	uint32_t counted_member;
	/* Offsets in a sample record; 0 if the field is absent. */
	uint8_t ip_offset, pid_offset, time_offset, address_offset, id_offset, period_offset;
	uint8_t fixed_size; /* up to and including PERIOD */
	/* Offsets back from the end of another kernel record; 0 if absent. */
	uint8_t trailer_size, trailer_pid_offset, trailer_time_offset, trailer_id_offset, trailer_cpu_offset;
};

/* A zeroed table is empty. */
struct bm_event_table {
	BM_VEC(struct bm_event) all;
	struct bm_hash_map by_id;
	bool has_counted_member; /* in any event */
};

/* A decoded SAMPLE record. */
struct bm_perf_sample {
	const struct bm_event *event; /* NULL, with nothing else set, if its ID is unknown */
	uint64_t ip, time;
	uint64_t period;	 /* PERIOD, or the counter delta of a group member; 0 if unknown */
	uint64_t address;	 /* of data, for a memory event; else 0 */
	uint64_t last_ip;	 /* at which a walk ended; 0 if unknown */
	const uint8_t *branches; /* struct perf_branch_entry, unaligned, newest first */
	uint32_t branch_count;
	uint32_t not_taken_count;
	const uint8_t *not_taken;  /* entries with BM_BRANCH_NOT_TAKEN, which precede branches */
	const uint8_t *call_chain; /* 64-bit addresses and PERF_CONTEXT markers, unaligned, innermost first */
	uint32_t call_chain_count;
	uint32_t pid;
	struct bm_sample_tag tag; /* zeroed if there is none */
	bool has_ranges;
	uint16_t mode; /* PERF_RECORD_MISC_CPUMODE_MASK of misc */
};

/* Returns whether samples of event hold the values and IDs of all counters in its group (perf's :S). */
static inline bool bm_event_reads_group(const struct bm_event *event)
{
	constexpr uint64_t format = PERF_FORMAT_GROUP | PERF_FORMAT_ID;

	return event->attr.sample_type & PERF_SAMPLE_READ && (event->attr.read_format & format) == format;
}

/* Returns whether event is not sampled itself, but read in the samples of its group's leader. */
static inline bool bm_event_is_group_member(const struct bm_event *event)
{
	return bm_event_reads_group(event) && !event->attr.sample_period;
}

/* Frees the contents of events. */
void bm_event_table_free(struct bm_event_table *events);

/* Updates events from an ATTR, EVENT_UPDATE or FEATURE record. Returns 0, -EBADMSG if record is too short,
 * -E2BIG if there are already BM_EVENTS_MAX events, or -ENOMEM. */
[[nodiscard]] int bm_event_table_update(struct bm_event_table *events, const uint8_t *record,
					struct bm_error *err);

/* Returns the event of a SAMPLE record, or NULL if it is unknown. */
static inline const struct bm_event *bm_event_find_by_sample(const struct bm_event_table *events,
							     const uint8_t *record)
{
	const struct bm_event *first = events->all.items;

	if (events->all.count < 2 || !first->id_offset ||
	    bm_record_load_header(record).size < first->id_offset + 8)
		return first;

	uint64_t id = bm_load64(record + first->id_offset),
		 number = id ? bm_hash_map_get(&events->by_id, id) : 1;

	return number ? first + number - 1 : nullptr;
}

/* Returns the timestamp of record, a sample of event, or 0 if it has none or event is NULL. */
static inline uint64_t bm_event_get_sample_time(const struct bm_event *event, const uint8_t *record)
{
	if (!event || !event->time_offset || bm_record_load_header(record).size < event->fixed_size)
		return 0;
	return bm_load64(record + event->time_offset);
}

/* Returns the event of a kernel record other than SAMPLE, by default the first; NULL if events is empty. */
const struct bm_event *bm_event_find_by_trailer(const struct bm_event_table *events, const uint8_t *record);

/* Returns the offset in record, a sample of leader, of the value of leader's counted_member, which its ID
 * follows; 0 if absent. */
size_t bm_event_find_member_value(const struct bm_event_table *events, const struct bm_event *leader,
				  const uint8_t *record);

/* Decodes a SAMPLE record into sample, which then points into record. Returns false if the fields exceed
 * the record size. */
[[nodiscard]] bool bm_sample_decode(const struct bm_event_table *events, const uint8_t *record,
				    struct bm_perf_sample *sample);

/* Reports that the fields of record exceed its size, and returns -EBADMSG. The caller adds the file name and
 * offset with bm_chunk_fail(). */
int bm_record_fail_size(const uint8_t *record, struct bm_error *err);
