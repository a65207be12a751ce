#include "common/perf_record_builder.h"

#include "common/util.h"

const struct perf_event_header bm_record_finished_round = { BM_RECORD_FINISHED_ROUND, 0,
							    sizeof(struct perf_event_header) };

static size_t get_record_size(const struct bm_record_parts *parts)
{
	size_t name_size = parts->name ? roundup(parts->name_length + 1, 8) : 0;

	return sizeof(struct perf_event_header) + parts->body_size + name_size + parts->trailer_size;
}

size_t bm_record_encode(void *out, const struct bm_record_parts *parts)
{
	const struct perf_event_header header = { parts->type, parts->misc,
						  (uint16_t)get_record_size(parts) };

	out = mempcpy(out, &header, sizeof(header));
	if (parts->body_size)
		out = mempcpy(out, parts->body, parts->body_size);
	if (parts->name) {
		out = mempcpy(out, parts->name, parts->name_length);
		out = mempcpy(out, &(uint64_t){}, 8 - parts->name_length % 8);
	}
	if (parts->trailer_size)
		memcpy(out, parts->trailer, parts->trailer_size);
	return header.size;
}

bool bm_record_append(bm_bytes *out, const struct bm_record_parts *parts)
{
	if (!bm_vec_reserve(out, get_record_size(parts)))
		return false;
	out->count += bm_record_encode(out->items + out->count, parts);
	return true;
}

struct bm_sample_id bm_record_get_sample_id(const struct perf_event_header *record)
{
	bool is_sample = record->type == PERF_RECORD_SAMPLE || record->type >= BM_RECORD_INTERNAL_MIN;
	struct bm_sample_id id;
	/* In a sample, the same fields follow the instruction pointer. */
	size_t offset = is_sample ? sizeof(*record) + sizeof(uint64_t) : record->size - sizeof(id);

	memcpy(&id, (const uint8_t *)record + offset, sizeof(id));
	return id;
}

void bm_record_set_build_id(struct bm_mmap2_record *record, const struct bm_build_id *id)
{
	record->map.header.misc |= PERF_RECORD_MISC_MMAP_BUILD_ID;
	record->build_id_size = id->size;
	memset(record->reserved, 0, sizeof(record->reserved));
	memcpy(record->build_id, id->bytes, sizeof(record->build_id));
}

struct perf_event_attr bm_attr_make_common(void)
{
	return (struct perf_event_attr){
		.size = PERF_ATTR_SIZE_VER7, /* the largest size that perf 6.1 accepts */
		.disabled = 1,
		.exclude_kernel = 1,
		.exclude_hv = 1,
		.use_clockid = 1,
		.clockid = CLOCK_MONOTONIC,
	};
}

struct perf_event_attr bm_attr_make_sampling(enum bm_source source)
{
	struct perf_event_attr attr = bm_attr_make_common();

	attr.type = PERF_TYPE_SOFTWARE;
	attr.config = PERF_COUNT_SW_CPU_CLOCK;
	attr.sample_type = PERF_SAMPLE_IP | BM_SAMPLE_ID_TYPE | PERF_SAMPLE_PERIOD;
	attr.sig_data = BM_ATTR_MAGIC + source;
	return attr;
}

void bm_attr_enable_branches(struct perf_event_attr *attr)
{
	attr->sample_type |= PERF_SAMPLE_BRANCH_STACK;
	attr->branch_sample_type = PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_ANY;
}

void bm_attr_enable_call_chains(struct perf_event_attr *attr)
{
	attr->sample_type |= PERF_SAMPLE_CALLCHAIN;
	attr->exclude_callchain_kernel = 1;
	if (attr->sample_type & PERF_SAMPLE_BRANCH_STACK)
		attr->branch_sample_type |= PERF_SAMPLE_BRANCH_TYPE_SAVE;
}

void bm_attr_enable_sideband(struct perf_event_attr *attr)
{
	/* No build_id: on unfixed kernels it corrupts the MMAP2 records of every other event. */
	attr->mmap = attr->mmap2 = 1;
	attr->comm = attr->comm_exec = attr->task = 1;
	attr->sample_id_all = 1;
}

static struct perf_event_header *encode_with_id(union bm_record_buffer *buffer, struct bm_record_parts parts,
						struct bm_sample_id id)
{
	parts.name_length = parts.name ? strnlen(parts.name, PATH_MAX - 1) : 0;
	parts.trailer = &id;
	parts.trailer_size = sizeof(id);
	bm_record_encode(buffer, &parts);
	return &buffer->header;
}

struct perf_event_header *bm_record_make_attr(union bm_record_buffer *buffer,
					      const struct perf_event_attr *attr)
{
	struct perf_event_attr copy = *attr;

	/* The process tracker adds build IDs to the MMAP2 records. */
	copy.build_id = attr->mmap2;
	bm_record_encode(buffer,
			 &(struct bm_record_parts){ BM_RECORD_ATTR, .body = &copy, .body_size = attr->size });
	return &buffer->header;
}

void bm_record_add_code_id(union bm_record_buffer *buffer, uint64_t code_id)
{
	const struct bm_code_id_suffix suffix = { BM_CODE_ID_MAGIC, code_id };
	uint8_t *trailer = buffer->bytes + buffer->header.size - sizeof(struct bm_sample_id);

	memmove(trailer + sizeof(suffix), trailer, sizeof(struct bm_sample_id));
	memcpy(trailer, &suffix, sizeof(suffix));
	buffer->header.size += sizeof(suffix);
}

struct perf_event_header *bm_record_make_exec(union bm_record_buffer *buffer, const char *name,
					      struct bm_sample_id id)
{
	const struct bm_comm_record comm = { { PERF_RECORD_COMM, PERF_RECORD_MISC_COMM_EXEC, 0 },
					     id.pid,
					     id.tid };

	return encode_with_id(buffer, (struct bm_record_parts){ BM_RECORD_FIXED_PART(&comm), .name = name },
			      id);
}

struct perf_event_header *bm_record_make_mmap2(union bm_record_buffer *buffer,
					       const struct bm_mmap2_record *fixed, const char *name,
					       struct bm_sample_id id)
{
	struct bm_mmap2_record mmap2 = *fixed;

	mmap2.map.header = (struct perf_event_header){ PERF_RECORD_MMAP2, PERF_RECORD_MISC_USER, 0 };
	mmap2.map.pid = id.pid;
	mmap2.map.tid = id.tid;
	return encode_with_id(buffer, (struct bm_record_parts){ BM_RECORD_FIXED_PART(&mmap2), .name = name },
			      id);
}

struct perf_event_header *bm_record_make_task(union bm_record_buffer *buffer, uint32_t type, uint16_t misc,
					      uint32_t parent_pid, struct bm_sample_id id)
{
	const struct bm_task_record task = { { type, misc, 0 }, id.pid, parent_pid, id.tid,
					     parent_pid,	id.time };

	return encode_with_id(buffer, (struct bm_record_parts){ BM_RECORD_FIXED_PART(&task) }, id);
}

struct perf_event_header *bm_record_make_loss(union bm_record_buffer *buffer, uint32_t type, uint64_t count,
					      uint64_t time)
{
	/* Only PERF_RECORD_LOST has an event ID, here 0, before the count. */
	const uint64_t words[] = { type == PERF_RECORD_LOST ? 0 : count, count };
	size_t size = type == PERF_RECORD_LOST ? sizeof(words) : sizeof(count);

	return encode_with_id(buffer, (struct bm_record_parts){ type, .body = words, .body_size = size },
			      (struct bm_sample_id){ .time = time });
}
