#include "aggregator/perf/event_table.h"

#include "common/error.h"

#include <stdio.h>

int bm_record_fail_size(const uint8_t *record, struct bm_error *err)
{
	return bm_fail(err, -EBADMSG, "its fields do not fit its size: type %u, size %u",
		       bm_record_load_header(record).type, bm_record_load_header(record).size);
}

void bm_event_table_free(struct bm_event_table *events)
{
	bm_vec_free(&events->all);
	bm_hash_map_free(&events->by_id);
}

/* If type has bit, returns *offset and advances it by one word; otherwise returns 0. */
static uint8_t allocate_field(uint64_t type, uint64_t bit, uint8_t *offset)
{
	if (!(type & bit))
		return 0;
	*offset += 8;
	return *offset - 8;
}

static void compute_layout(struct bm_event *event)
{
	uint64_t type = event->attr.sample_type;
	uint8_t offset = sizeof(struct perf_event_header);
	uint8_t identifier_offset = allocate_field(type, PERF_SAMPLE_IDENTIFIER, &offset);

	event->ip_offset = allocate_field(type, PERF_SAMPLE_IP, &offset);
	event->pid_offset = allocate_field(type, PERF_SAMPLE_TID, &offset);
	event->time_offset = allocate_field(type, PERF_SAMPLE_TIME, &offset);
	event->address_offset = allocate_field(type, PERF_SAMPLE_ADDR, &offset);
	event->id_offset = allocate_field(type, PERF_SAMPLE_ID, &offset);
	allocate_field(type, PERF_SAMPLE_STREAM_ID, &offset);
	allocate_field(type, PERF_SAMPLE_CPU, &offset);
	event->period_offset = allocate_field(type, PERF_SAMPLE_PERIOD, &offset);
	event->fixed_size = offset;
	if (identifier_offset)
		event->id_offset = identifier_offset;
	if (!event->attr.sample_id_all)
		return;

	offset = 8;
	identifier_offset = allocate_field(type, PERF_SAMPLE_IDENTIFIER, &offset);
	event->trailer_cpu_offset = allocate_field(type, PERF_SAMPLE_CPU, &offset);
	allocate_field(type, PERF_SAMPLE_STREAM_ID, &offset);
	event->trailer_id_offset = allocate_field(type, PERF_SAMPLE_ID, &offset);
	event->trailer_time_offset = allocate_field(type, PERF_SAMPLE_TIME, &offset);
	event->trailer_pid_offset = allocate_field(type, PERF_SAMPLE_TID, &offset);
	event->trailer_size = offset - 8;
	if (identifier_offset)
		event->trailer_id_offset = identifier_offset;
}

/* Derives a name from attr, for use until the recording provides one. */
static void set_default_name(struct bm_event *event)
{
	static const char *const hardware[] = { "cycles",	"instructions", "cache-references",
						"cache-misses", "branches",	"branch-misses" };
	static const char *const software[] = { "cpu-clock", "task-clock", "page-faults", "context-switches",
						[PERF_COUNT_SW_DUMMY] = "dummy" };
	const struct perf_event_attr *attr = &event->attr;
	uint32_t config = (uint32_t)attr->config; /* The upper half names the PMU of a hybrid CPU. */
	const char *name = nullptr;

	if (attr->type == PERF_TYPE_HARDWARE && config < BM_COUNT(hardware))
		name = hardware[config];
	if (attr->type == PERF_TYPE_SOFTWARE && config < BM_COUNT(software))
		name = software[config];
	if (name)
		snprintf(event->name, sizeof(event->name), "%s", name);
	else if (attr->type == PERF_TYPE_RAW || attr->type >= PERF_TYPE_MAX)
		snprintf(event->name, sizeof(event->name), "r%llx", attr->config);
	else
		snprintf(event->name, sizeof(event->name), "type%u-%llx", attr->type, attr->config);
}

static bool records_every_branch(uint64_t filter)
{
	const uint64_t kinds = PERF_SAMPLE_BRANCH_ANY_CALL | PERF_SAMPLE_BRANCH_ANY_RETURN |
			       PERF_SAMPLE_BRANCH_IND_CALL | PERF_SAMPLE_BRANCH_COND |
			       PERF_SAMPLE_BRANCH_IND_JUMP | PERF_SAMPLE_BRANCH_CALL |
			       PERF_SAMPLE_BRANCH_ABORT_TX;

	return !(filter & PERF_SAMPLE_BRANCH_CALL_STACK) &&
	       (filter & PERF_SAMPLE_BRANCH_ANY || !(filter & kinds));
}

static int add_event(struct bm_event_table *events, const uint8_t *record, struct bm_cursor *cur,
		     struct bm_error *err)
{
	struct bm_event event = {};

	if (events->all.count == BM_EVENTS_MAX)
		return bm_fail(err, -E2BIG, "more than %zu events", BM_EVENTS_MAX);

	uint32_t size = PERF_ATTR_SIZE_VER0;

	if (cur->remaining >= size)
		size = MAX(size, bm_load32(cur->pos + offsetof(struct perf_event_attr, size)));
	const uint8_t *attr = bm_cursor_read_array(cur, 1, size);

	if (!attr)
		return bm_record_fail_size(record, err);
	memcpy(&event.attr, attr, MIN(size, sizeof(event.attr)));
	compute_layout(&event);
	set_default_name(&event);
	event.source = event.attr.sample_type & PERF_SAMPLE_BRANCH_STACK ? BM_SOURCE_HARDWARE : BM_SOURCE_IP;
	event.has_ranges = records_every_branch(event.attr.branch_sample_type);
	if (event.attr.sig_data - BM_ATTR_MAGIC < BM_SOURCE_COUNT) {
		event.source = (enum bm_source)(event.attr.sig_data - BM_ATTR_MAGIC);
		event.has_tags = event.attr.sample_type & PERF_SAMPLE_RAW;
	}
	if (!bm_vec_push(&events->all, event))
		return bm_fail_memory(err);
	while (cur->remaining >= sizeof(uint64_t))
		if (!bm_hash_map_put(&events->by_id, bm_cursor_read_u64(cur), events->all.count))
			return bm_fail_memory(err);
	return 0;
}

static void set_name(struct bm_event_table *events, uint64_t number, const uint8_t *name, size_t size)
{
	if (number && number <= events->all.count && size && *name)
		snprintf(events->all.items[number - 1].name, sizeof(events->all.items->name), "%.*s",
			 (int)size, name);
}

/* Names are optional, so corrupt data only ends the list. */
static void read_names(struct bm_event_table *events, struct bm_cursor *cur)
{
	uint32_t count = bm_cursor_read_u32(cur), attr_size = bm_cursor_read_u32(cur);

	for (uint32_t i = 0; i < count; i++) {
		bm_cursor_read_array(cur, 1, attr_size);

		uint32_t id_count = bm_cursor_read_u32(cur), size = bm_cursor_read_u32(cur);
		const uint8_t *name = bm_cursor_read_array(cur, size, 1),
			      *ids = bm_cursor_read_array(cur, id_count, 8);

		if (cur->overrun)
			return;
		for (size_t k = 0; k < id_count; k++)
			set_name(events, bm_hash_map_get(&events->by_id, bm_load64(ids + 8 * k)), name, size);
		if (!id_count)
			set_name(events, i + 1, name, size);
	}
}

int bm_event_table_update(struct bm_event_table *events, const uint8_t *record, struct bm_error *err)
{
	struct perf_event_header header = bm_record_load_header(record);
	struct bm_cursor cur = bm_cursor_make(record + sizeof(header), header.size - sizeof(header));

	if (header.type == BM_RECORD_ATTR)
		return add_event(events, record, &cur, err);

	uint64_t kind = bm_cursor_read_u64(&cur);

	if (header.type == BM_RECORD_FEATURE && kind == BM_FEATURE_EVENT_DESC)
		read_names(events, &cur);
	if (header.type == BM_RECORD_EVENT_UPDATE && kind == BM_EVENT_UPDATE_NAME) {
		uint64_t id = bm_cursor_read_u64(&cur);

		set_name(events, bm_hash_map_get(&events->by_id, id), cur.pos, cur.remaining);
	}
	return 0;
}

const struct bm_event *bm_event_find_by_trailer(const struct bm_event_table *events, const uint8_t *record)
{
	const struct bm_event *first = events->all.items;
	size_t size = bm_record_load_header(record).size;

	if (events->all.count < 2 || !first->trailer_id_offset || size < first->trailer_id_offset)
		return first;

	uint64_t number =
		bm_hash_map_get(&events->by_id, bm_load64(record + size - first->trailer_id_offset));

	return number ? first + number - 1 : first;
}

/* The entries of READ: a value, and then an ID if the format has one. */
struct read_counters {
	const uint8_t *items; /* NULL if they do not fit the record */
	size_t count, item_size;
};

static struct read_counters parse_counters(struct bm_cursor *cur, uint64_t format)
{
	size_t time_count =
		!!(format & PERF_FORMAT_TOTAL_TIME_ENABLED) + !!(format & PERF_FORMAT_TOTAL_TIME_RUNNING);
	size_t word_count = 1 + !!(format & PERF_FORMAT_ID) + !!(format & PERF_FORMAT_LOST);
	uint64_t member_count = format & PERF_FORMAT_GROUP ? bm_cursor_read_u64(cur) : 1;

	bm_cursor_read_array(cur, time_count, 8);
	return (struct read_counters){ bm_cursor_read_array(cur, member_count, 8 * word_count), member_count,
				       8 * word_count };
}

size_t bm_event_find_member_value(const struct bm_event_table *events, const struct bm_event *leader,
				  const uint8_t *record)
{
	struct bm_cursor cur = bm_cursor_make(record, bm_record_load_header(record).size);
	uint64_t number = (uint64_t)(leader - events->all.items) + leader->counted_member + 1;

	bm_cursor_read_array(&cur, 1, leader->fixed_size);

	struct read_counters counters = parse_counters(&cur, leader->attr.read_format);

	for (size_t i = 0; !cur.overrun && i < counters.count; i++) {
		const uint8_t *item = counters.items + i * counters.item_size;

		if (bm_hash_map_get(&events->by_id, bm_load64(item + 8)) == number)
			return (size_t)(item - record);
	}
	return 0;
}

/* As in perf, a member has a sample if its counter has increased. bm_group_reads_make_deltas() has
 * converted the values to deltas. */
static void assign_to_member(const struct bm_event_table *events, const uint8_t *record,
			     struct bm_perf_sample *sample)
{
	size_t offset = bm_event_find_member_value(events, sample->event, record);

	if (!offset || !bm_load64(record + offset))
		return;
	sample->period = bm_load64(record + offset);
	sample->event += sample->event->counted_member;
}

static bool starts_with_not_taken(const struct bm_perf_sample *sample)
{
	return sample->branch_count &&
	       bm_load64(sample->branches + 2 * sizeof(uint64_t)) & BM_BRANCH_NOT_TAKEN;
}

/* Moves the newest entries that were not taken out of the stack of sample. */
static void split_not_taken(struct bm_perf_sample *sample)
{
	sample->not_taken = sample->branches;
	sample->ip = sample->ip ?: bm_load64(sample->branches);
	for (; starts_with_not_taken(sample); sample->branch_count--) {
		sample->branches += sizeof(struct perf_branch_entry);
		sample->not_taken_count++;
	}
	/* An entry without a source is SPE's previous-branch target. Only ranges that end at a taken branch
	 * count, or code before a branch that is not taken would count twice. */
	if (sample->branch_count == 1 && !bm_load64(sample->branches))
		sample->branch_count = 0;
}

/* The fields after the branch stack are unused and are not parsed. */
bool bm_sample_decode(const struct bm_event_table *events, const uint8_t *record,
		      struct bm_perf_sample *sample)
{
	const struct bm_event *event = bm_event_find_by_sample(events, record);
	struct perf_event_header header = bm_record_load_header(record);

	*sample = (struct bm_perf_sample){ .event = event,
					   .mode = header.misc & PERF_RECORD_MISC_CPUMODE_MASK };
	if (!event)
		return true;
	if (header.size < event->fixed_size)
		return false;
	sample->ip = event->ip_offset ? bm_load64(record + event->ip_offset) : 0;
	sample->pid = event->pid_offset ? bm_load32(record + event->pid_offset) : 0;
	sample->time = event->time_offset ? bm_load64(record + event->time_offset) : 0;
	sample->period = event->period_offset ? bm_load64(record + event->period_offset) : 0;
	sample->address = event->is_memory ? bm_load64(record + event->address_offset) : 0;

	struct bm_cursor cur = bm_cursor_make(record + event->fixed_size, header.size - event->fixed_size);
	uint64_t type = event->attr.sample_type;

	if (type & PERF_SAMPLE_READ) {
		parse_counters(&cur, event->attr.read_format);
		if (event->counted_member)
			assign_to_member(events, record, sample);
	}
	if (type & PERF_SAMPLE_CALLCHAIN) {
		uint64_t count = bm_cursor_read_u64(&cur);

		sample->call_chain = bm_cursor_read_array(&cur, count, sizeof(uint64_t));
		sample->call_chain_count = (uint32_t)count;
	}
	if (type & PERF_SAMPLE_RAW) {
		uint32_t size = bm_cursor_read_u32(&cur);
		const uint8_t *raw = bm_cursor_read_array(&cur, size, 1);

		if (event->has_tags && raw && size >= sizeof(sample->tag))
			memcpy(&sample->tag, raw, sizeof(sample->tag));
		if (event->has_tags && raw && size >= sizeof(struct bm_walk_tag))
			sample->last_ip = bm_load64(raw + offsetof(struct bm_walk_tag, last_ip));
	}
	if (type & PERF_SAMPLE_BRANCH_STACK) {
		uint64_t count = bm_cursor_read_u64(&cur);

		/* The kernel omits hw_idx if there is no branch stack. */
		if (count && event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_HW_INDEX)
			bm_cursor_read_u64(&cur);
		sample->branches = bm_cursor_read_array(&cur, count, sizeof(struct perf_branch_entry));
		sample->branch_count = (uint32_t)count;
		sample->has_ranges = event->has_ranges;
		if (sample->branches && starts_with_not_taken(sample))
			split_not_taken(sample);
	}
	return !cur.overrun;
}
