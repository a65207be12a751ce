/* recording_targets.c: targets for the input formats. Each adds the headers and checksums that its input
 * needs to reach the parser, aggregates it, and writes the resulting profile. */
#include "aggregator/aggregate.h"
#include "aggregator/perf/auxtrace.h"
#include "common/profile/bmprof_format.h"
#include "common/profile/bmprof_writer.h"
#include "common/ring_format.h"
#include "common/util.h"
#include "exporter/report/report.h"
#include "tests/fuzz/targets.h"

#include <unistd.h>
#include <xxhash.h>

/* Writes the input file for the size bytes at data. */
typedef void input_writer(FILE *file, const uint8_t *data, size_t size);

static void write_unmodified(FILE *file, const uint8_t *data, size_t size)
{
	fwrite(data, 1, size, file);
}

/* Writes a pipe-mode perf.data whose Arm SPE trace is data. */
static void write_spe_recording(FILE *file, const uint8_t *data, size_t size)
{
	const struct {
		[[gnu::nonstring]] char magic[8];
		uint64_t size;
		struct perf_event_header attr_header;
		struct perf_event_attr attr;
		struct perf_event_header info_header;
		uint64_t kind;
		struct bm_mmap_record map;
		char name[8];
		struct bm_auxtrace_record trace;
	} prefix = {
		BM_PERF_MAGIC,
		BM_PERF_PIPE_HEADER_SIZE,
		{ BM_RECORD_ATTR, 0, sizeof(struct perf_event_header) + sizeof(struct perf_event_attr) },
		{ .size = sizeof(struct perf_event_attr), .sample_type = PERF_SAMPLE_TID },
		{ BM_RECORD_AUXTRACE_INFO, 0, 16 },
		BM_AUXTRACE_ARM_SPE,
		{ .header = { PERF_RECORD_MMAP, 0, sizeof(struct bm_mmap_record) + 8 },
		  .pid = 1,
		  .tid = 1,
		  .start = 4096,
		  .length = UINT64_C(1) << 47 },
		"/a",
		{ .header = { BM_RECORD_AUXTRACE, 0, sizeof(struct bm_auxtrace_record) },
		  .size = size,
		  .tid = 1 },
	};

	fwrite(&prefix, sizeof(prefix), 1, file);
	fwrite(data, 1, size, file);
}

static_assert(sizeof(struct bm_ring_header) == 320, "update RING_HEADER_SIZE in seeds.py");

/* data is a ring header followed by batches, whose checksums are recomputed. */
static void write_ring(FILE *file, const uint8_t *data, size_t size)
{
	struct bm_cursor cursor = bm_cursor_make(data, size);
	const uint8_t *header = bm_cursor_read_array(&cursor, 1, sizeof(struct bm_ring_header));
	struct bm_ring_batch batch;

	if (!header || ftruncate(fileno(file), BM_RING_DATA_OFFSET + BM_RING_CAPACITY_MIN))
		return;
	fwrite(header, sizeof(struct bm_ring_header), 1, file);
	fseek(file, BM_RING_DATA_OFFSET, SEEK_SET);
	while ((header = bm_cursor_read_array(&cursor, 1, sizeof(batch)))) {
		memcpy(&batch, header, sizeof(batch));

		size_t padded_size = MIN(bm_ring_get_stride(batch.size) - sizeof(batch), cursor.remaining);

		batch.checksum = bm_ring_compute_checksum(batch.sequence, cursor.pos,
							  MIN(batch.size, cursor.remaining));
		fwrite(&batch, sizeof(batch), 1, file);
		fwrite(bm_cursor_read_array(&cursor, 1, padded_size), 1, padded_size, file);
	}
}

/* data is a .bmprof file, whose frame checksums are recomputed. */
static void write_bmprof(FILE *file, const uint8_t *data, size_t size)
{
	struct bm_cursor cursor = bm_cursor_make(data, size);
	size_t preamble_size = MIN(size, sizeof(struct bm_bmprof_preamble));
	struct bm_bmprof_frame frame;

	fwrite(bm_cursor_read_array(&cursor, 1, preamble_size), 1, preamble_size, file);
	for (uint64_t index = 0; cursor.remaining >= sizeof(frame); index++) {
		memcpy(&frame, bm_cursor_read_array(&cursor, 1, sizeof(frame)), sizeof(frame));

		size_t payload_size = MIN(frame.size, cursor.remaining);

		frame.checksum = XXH3_64bits_withSeed(cursor.pos, payload_size, index);
		fwrite(&frame, sizeof(frame), 1, file);
		fwrite(bm_cursor_read_array(&cursor, 1, payload_size), 1, payload_size, file);
	}
	fwrite(cursor.pos, 1, cursor.remaining, file);
}

/* Returns the profile of the input at path, or NULL if it is rejected with a message. */
static struct bm_profile *read_profile(const char *path)
{
	const struct bm_aggregate_options options = { .read.threads = 1 };
	struct bm_profile *profile = nullptr;
	struct bm_error err = { "" };
	int rc = bm_aggregate_inputs(&path, 1, &options, &profile, &err);

	FUZZ_CHECK(rc != -ENOMEM && (!rc || *err.message));
	return profile;
}

/* Checks that profile can be reported, and that its statistics survive a .bmprof round trip. */
static void check_profile(const struct bm_profile *profile)
{
	char path[TEMPORARY_PATH_SIZE];
	FILE *file = create_memory_file(path);
	bm_binary_stats_vec binary_stats = {};
	struct bm_error err;

	FUZZ_CHECK(!bm_bmprof_write(profile, 1, file, &err) && !fflush(file));

	struct bm_profile *copy = read_profile(path);

	FUZZ_CHECK(copy && !memcmp(&copy->stats, &profile->stats, sizeof(profile->stats)));
	FUZZ_CHECK(!bm_binary_stats_collect(profile, &binary_stats, &err));
	FUZZ_CHECK(!bm_report_write_json(profile, &binary_stats, nullptr, nullptr, file, &err));
	bm_report_write_text(profile, &binary_stats, file);
	bm_vec_free(&binary_stats);
	bm_profile_free(copy);
	fclose(file);
}

static bool aggregate_input(input_writer *write_input, const uint8_t *data, size_t size)
{
	char path[TEMPORARY_PATH_SIZE];
	FILE *file = create_memory_file(path);

	write_input(file, data, size);
	fflush(file);

	struct bm_profile *profile = read_profile(path);
	bool is_accepted = profile;

	if (profile)
		check_profile(profile);
	bm_profile_free(profile);
	fclose(file);
	return is_accepted;
}

bool fuzz_input_file(const uint8_t *data, size_t size)
{
	return aggregate_input(write_unmodified, data, size);
}

bool fuzz_spe_trace(const uint8_t *data, size_t size)
{
	return aggregate_input(write_spe_recording, data, size);
}

bool fuzz_ring(const uint8_t *data, size_t size)
{
	return aggregate_input(write_ring, data, size);
}

bool fuzz_bmprof(const uint8_t *data, size_t size)
{
	return aggregate_input(write_bmprof, data, size);
}
