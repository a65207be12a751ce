/* perf_record_builder.h: encodes perf records. bm_record_encode() and bm_record_append() accept any layout.
 * The other functions use the collector's: records are 8-byte aligned, and every kernel record except a
 * sample ends with a struct bm_sample_id. */
#pragma once
#include "common/build_id.h"
#include "common/perf_records.h"
#include "common/vec.h"

#include <limits.h>

struct bm_error;

/* The contents of a record, in order. Any part may be absent. The total must not exceed BM_RECORD_SIZE_MAX
 * bytes.
 */
struct bm_record_parts {
	uint32_t type;
	uint16_t misc;
	const void *body; /* follows the header */
	size_t body_size;
	const char *name; /* if not NULL: name_length bytes, then 1 to 8 NUL bytes up to a multiple of 8 */
	size_t name_length;
	const void *trailer; /* copied without padding */
	size_t trailer_size;
};

/* Initializes type, misc, body and body_size from *record, a struct that starts with a perf_event_header,
 * whose size field is ignored. Example: { BM_RECORD_FIXED_PART(&comm), .name = "" }. */
#define BM_RECORD_FIXED_PART(record)                                                                         \
	.type = bm_record_load_header(record).type, .misc = bm_record_load_header(record).misc,              \
	.body = (const uint8_t *)(record) + sizeof(struct perf_event_header),                                \
	.body_size = sizeof(*(record)) - sizeof(struct perf_event_header)

/* Writes the record to out, which may be unaligned and must be large enough. Returns the record's size. */
size_t bm_record_encode(void *out, const struct bm_record_parts *parts);
/* Appends the record to out; parts must not point into out. Returns false if allocation fails. */
[[nodiscard]] bool bm_record_append(bm_bytes *out, const struct bm_record_parts *parts);

/* The sample_type that gives a struct bm_sample_id. */
#define BM_SAMPLE_ID_TYPE (PERF_SAMPLE_TID | PERF_SAMPLE_TIME)

struct bm_sample_id {
	uint32_t pid, tid;
	uint64_t time;
};

/* A buffer that is large enough for any record except a sample. */
union bm_record_buffer {
	struct perf_event_header header;
	struct bm_mmap2_record mmap2;
	struct bm_comm_record comm;
	uint8_t bytes[sizeof(struct bm_mmap2_record) + PATH_MAX + sizeof(struct bm_code_id_suffix) +
		      sizeof(struct bm_sample_id)];
};

/* Receives one record, which is valid only during the call. Returns 0, or -errno with a message in err. */
typedef int bm_record_fn(void *context, const struct perf_event_header *record, struct bm_error *err);

/* A complete FINISHED_ROUND record. */
extern const struct perf_event_header bm_record_finished_round;

/* Returns the PID, TID and time of record. */
struct bm_sample_id bm_record_get_sample_id(const struct perf_event_header *record);

/* Returns the file name that follows the fixed part of record. */
static inline const char *bm_record_get_mmap2_name(const struct bm_mmap2_record *record)
{
	return (const char *)(record + 1);
}

/* Stores id in record, in place of the device and inode numbers. */
void bm_record_set_build_id(struct bm_mmap2_record *record, const struct bm_build_id *id);

/* Inserts a struct bm_code_id_suffix into the MMAP2 record in buffer, which must not have one. */
void bm_record_add_code_id(union bm_record_buffer *buffer, uint64_t code_id);

/* Returns the attr fields that all events share: disabled, user space only, CLOCK_MONOTONIC. */
struct perf_event_attr bm_attr_make_common(void);
/* Returns the attr of a CPU-clock event whose samples are a struct bm_sample_record, tagged with source. The
 * caller sets the period. */
struct perf_event_attr bm_attr_make_sampling(enum bm_source source);
/* Makes attr request user-space branch stacks. */
void bm_attr_enable_branches(struct perf_event_attr *attr);
/* Makes attr request user-space call chains and, if it has branch stacks, the type of each branch. */
void bm_attr_enable_call_chains(struct perf_event_attr *attr);
/* Makes attr request MMAP2, COMM, FORK and EXIT records, with sample_id trailers. */
void bm_attr_enable_sideband(struct perf_event_attr *attr);

/* Builds the ATTR record for attr in buffer, and returns it. */
struct perf_event_header *bm_record_make_attr(union bm_record_buffer *buffer,
					      const struct perf_event_attr *attr);
/* Builds the COMM record of an exec in buffer, and returns it. name is truncated to PATH_MAX - 1 bytes. */
struct perf_event_header *bm_record_make_exec(union bm_record_buffer *buffer, const char *name,
					      struct bm_sample_id id);
/* Builds an MMAP2 record in buffer from fixed, whose header, PID and TID are ignored, and returns it. name is
 * truncated to PATH_MAX - 1 bytes. */
struct perf_event_header *bm_record_make_mmap2(union bm_record_buffer *buffer,
					       const struct bm_mmap2_record *fixed, const char *name,
					       struct bm_sample_id id);
/* Builds a record of type PERF_RECORD_FORK or PERF_RECORD_EXIT in buffer, and returns it. */
struct perf_event_header *bm_record_make_task(union bm_record_buffer *buffer, uint32_t type, uint16_t misc,
					      uint32_t parent_pid, struct bm_sample_id id);
/* Builds a record of type PERF_RECORD_LOST or PERF_RECORD_LOST_SAMPLES in buffer, and returns it. */
struct perf_event_header *bm_record_make_loss(union bm_record_buffer *buffer, uint32_t type, uint64_t count,
					      uint64_t time);
